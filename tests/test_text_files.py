import numpy as np
import pytest

from o3d_lepard import CloudError, read_cloud

POINTS = [(1.5, -2.25, 3.125), (1004.5, 5.5, 6.75), (0.5, 8.25, -9.5)]


def rows(form, mark="."):
    """`form` may use x, y, z and the row's number n."""
    lines = (form.format(x=x, y=y, z=z, n=n) for n, (x, y, z) in enumerate(POINTS, 1))
    return "".join(f"{line.replace('.', mark)}\n" for line in lines)


PLAIN = rows("{x} {y} {z}")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.XYZ", PLAIN),
        ("a.xyz", rows("  {x:10e}   {y:+}\t{z} ")),
        ("a.xyz", PLAIN.replace("\n", "\r")),
        ("a.xyz", "# Scan 3 of 12 in 2027\n" + PLAIN.replace("\n", "\n\n# more\n")),
        ("a.xyz", rows("{x} {y} {z}", ",")),
        ("a.txt", rows("{x}\t{y}\t{z}", ",")),
        ("a.txt", ("X\tY\tZ\r\n" + rows("{x}\t{y}\t{z}")).encode("utf-16")),
        ("a.txt", "X [m] Y [m] Z [m]\n" + PLAIN),
        ("a.txt", rows("{n} {x} {y} {z}")),
        ("a.txt", rows("P{n} {x} {y} {z} kerb")),
        ("a.asc", "//X Y Z R G B Scalar_field\n3\n" + rows("{x} {y} {z} 1 2 3 0.5")),
        ("a.csv", rows("{x}, {y}, {z}")),
        ("a.csv", rows("{x},{y},{z},")),
        ("a.csv", "\ufeffz,time,Y,X\n" + rows("{z},7,{y},{x}")),
        ("a.csv", "sep=;\nZ;X;Y\n" + rows("{z};{x};{y}", ",")),
        ("a.csv", "Site 4,,,\n,,,\nPoint,Northing,Easting,Elevation\n" + rows("{n},{y},{x},{z}") + ",,,\n"),
        ("a.csv", "Rechtswert;Hochwert;Höhe\n".encode("cp1252") + rows("{x};{y};{z}", ",").encode()),
        ("a.csv", rows('"{x}"|"{y}"|"{z}"', ",").replace("|", ",")),
        ("a.csv", "x,y,z,note\n" + rows('"{x:,}",{y},{z},"left, top"')),
        ("a.csv", "x;y;z\n1,5;-2,25;3,125\n1.004,5;5,5;6,75\n0,5;8,25;-9,5"),
        ("a.csv", ",x,y,z,i\n" + rows("{n},{x},{y},{z},4").replace(",4\n", ",\n", 1)),
        ("a.csv", '"Points:0","Points:1","Points:2"\n' + rows("{x},{y},{z}")),
        ("a.csv", ",0,1,2\n" + rows("{n},{x},{y},{z}").replace("-", "\N{MINUS SIGN}")),
        ("a.csv", "Id,Northing [m],Easting [m],Ht. [m],Code\n" + rows("{n},{y},{x},{z},7")),
        ("a.csv", "time,intensity,px,py,pz\n" + rows("0.{n},7,{x},{y},{z}")),
        ("a.csv", rows("{x:,};{y};{z}").replace(",", "\u2019").encode("cp1252")),
        ("a.pts", "3\n" + rows("{x} {y} {z} -1200 9 9 9")),
        ("a.pts", "1\n" + PLAIN.replace("\n", "\n2\n", 1)),
    ],
)
def test_text_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    np.testing.assert_array_equal(read_cloud(tmp_path / name).points, POINTS)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.pts", "{x} {y} {z} 17 255 51 0"),
        ("a.asc", "{x} {y} {z} 255 51 0 17 0 0.6 0.8"),
        ("a.xyzrgb", "{x} {y} {z} 1 0.2 0"),
    ],
)
def test_colours_and_normals_are_found_without_a_header(tmp_path, name, form):
    (tmp_path / name).write_text(rows(form))
    cloud = read_cloud(tmp_path / name)
    np.testing.assert_allclose(cloud.colors, [(1, 0.2, 0)] * 3)
    assert np.array(cloud.normals).tolist() == ([[0, 0.6, 0.8]] * 3 if name == "a.asc" else [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "dear reader", "no line at its start has three numbers"),
        ("a.csv", "x,y,z\n", "no line at its start has three numbers"),
        ("a.xyz", PLAIN + "1.5 2", "line 4 has 2 values"),
        ("a.xyz", PLAIN * 9000 + "1 2 x\n", "line 27001: 'x' is no number"),
        ("a.xyz", PLAIN * 100 + "1,5 2,5 3,5\n", "line 301: '1,5' is no number"),
        ("a.csv", "x,y,z\n#REF!,1,2\n" + rows("{x},{y},{z}"), "line 2: '#REF!' is no number"),
        ("a.xyz", "n/a 1 2\n" + PLAIN, "line 1: 'n/a' is no number"),
        ("a.csv", "time,u,v,w\n" + rows("0.{n},{x},{y},{z}"), "does not say which are x, y and z"),
        ("a.csv", "".join(f"{n},30,0.5,{n}.5,2.5\n" for n in range(9)), "column 2 or 3"),
        ("a.csv", "".join(f"17.0{n},0.5,{n}.5,2.5\n" for n in range(9)), "column 1 or 2"),
        ("a.csv", "1.200;350;12\n" * 3, "decimals or thousands"),
        ("a.asc", "//X Y Z\n4\n" + PLAIN, "promises 4 points"),
        ("a.pts", "4\n" + PLAIN, "promises 4 points, and it holds 3"),
        ("a.csv", "x,y,z\n" + rows("{x},{y},{z}", ","), "names 3 columns, and its rows have 6"),
        ("a.csv", "1,05,2,25,3,5\n" * 3, "both decimals and columns"),
        ("a.csv", "1,200;350;12\n" * 3, "decimals or thousands"),
        ("a.csv", "lat,lon,height\n" + rows("{x},{y},{z}"), "holds angles"),
        ("a.csv", "x (m),y (m),z (mm)\n" + rows("{x},{y},{z}"), "different units"),
        ("a.csv", "x,y,z,X\n" + rows("{x},{y},{z},{x}"), "names x more than once"),
        ("a.xyz", rows("0 {n} {x} {y} {z}") * 3, "add a line that names the columns"),
    ],
)
def test_doubtful_text_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(CloudError, match=f"{name}.*{cause}"):
        read_cloud(tmp_path / name)
