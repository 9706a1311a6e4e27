import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import open3d as o3d
import pytest
from helpers import cloud, gap

ROOT = Path(__file__).parent.parent

USE_WITHOUT_TORCH = """
import sys
import o3d_lepard.demo
assert "lepard" in o3d_lepard.registry.names("matcher")
assert o3d_lepard.plugins.__file__.startswith(sys.argv[1])
assert o3d_lepard.register(*o3d_lepard.demo.demo_pair()[:2]).trusted
assert not {"torch", "numba", "onnx"} & sys.modules.keys()
"""


@pytest.mark.skipif(not shutil.which("uv"), reason="uv builds the wheel")
def test_the_wheel_works_outside_the_checkout_without_torch(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)
    subprocess.run(
        ["uv", "build", "--quiet", "--python", sys.executable, "-o", tmp_path, tmp_path / "source"],
        check=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 40e6
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"o3d_lepard"}
    for folder in ("exports", "lightning_modules", "plugins", "o3d_lepard"):
        installed = site / "o3d_lepard" / folder.removeprefix("o3d_lepard")
        for path in (tmp_path / "source" / folder).rglob("*.*"):
            assert (installed / path.relative_to(tmp_path / "source" / folder)).exists()
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", USE_WITHOUT_TORCH, site], check=True, cwd=tmp_path, env=environment)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/quick-start.md", "docs/from-open3d.md", "docs/plugins.md"]
)
def test_the_manuals_python_runs(page, room, tmp_path, monkeypatch):
    source, target, truth = room
    monkeypatch.chdir(tmp_path)
    for name, points in {"a.ply": source, "b.ply": target}.items():
        o3d.io.write_point_cloud(name, cloud(points))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, names)
    assert gap(source, names["result"].transformation, truth) < 0.01


def test_the_command_registers_without_loading_open3d(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "o3d_lepard", "demo"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stderr
    assert ("onnxruntime" in imports, "open3d" in imports) == (True, False)
