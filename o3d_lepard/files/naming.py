"""What the columns of a table mean, from its header or else from their values."""

import re
from collections.abc import Sequence

import numpy as np

from o3d_lepard.files.columns import COLOURS, NORMALS, POSITIONS

UNIT = re.compile(r"\s*[(\[]([^)\]]*)[)\]]")
_AXIS = (
    "(?:p|pos|position|point|points|coord|coordinate|cartesian)?{0}(?:pos|coord|coordinate|value|mm|cm|m|ft)?"
)
_PATTERNS = {
    **{axis: f"{_AXIS.format(axis)}|points(?:mxyz)?{index}" for index, axis in enumerate(POSITIONS)},
    **{f"n{axis}": f"n(?:orm|ormal)?{axis}|{axis}normal|normals{k}" for k, axis in enumerate(POSITIONS)},
    **{colour: f"{colour[0]}f?|(?:colou?r|diffuse)?{colour}" for colour in COLOURS},
    "intensity": "i|intensity",
}
# These count only where no column is called x, y or z.
_SURVEY_PATTERNS = {
    "x": "e|east|easting|ost|rechtswert|est|este",
    "y": "n|north|northing|nord|hochwert|norte",
    "z": "h|el|elev|elevation|.*height|alt|altitude|rl|level|h(?:oe)?he|cota",
}
_ANGLES = re.compile("lat|latitude|lon|long|longitude|lng|azimuth")


def meanings(header: Sequence[str]) -> list[str] | None:
    """A header's names, with the usual ones where they apply. None if it does not name the positions."""
    names = [" ".join(UNIT.sub("", cell).split()) for cell in header]
    bare = [re.sub("[^a-z0-9]", "", name.lower()) for name in names]
    found: dict[str, list[int]] = {}
    for meaning, pattern in (*_PATTERNS.items(), *_SURVEY_PATTERNS.items()):
        places = [k for k, own in enumerate(bare) if re.fullmatch(pattern, own)]
        found[meaning] = (found[meaning] or places[:1]) if meaning in found else places
    if (
        found["x"]
        and found["y"]
        and not found["z"]
        and (after := max(found["x"] + found["y"]) + 1) < len(names)
    ):
        found["z"] = [] if any(after in places for places in found.values()) else [after]
    if not all(found[axis] for axis in POSITIONS):
        if angles := list(filter(_ANGLES.fullmatch, bare)):
            raise ValueError(f"its column {angles[0]} holds angles; convert it to x, y and z in one unit")
        return None
    for axis in POSITIONS:
        if len(found[axis]) > 1:
            raise ValueError(
                f"its header names {axis} more than once: {', '.join(names[k] for k in found[axis])}"
            )
    units = {unit.lower() for axis in POSITIONS for unit in UNIT.findall(header[found[axis][0]])}
    if len(units) > 1:
        raise ValueError(f"its header gives x, y and z in different units: {', '.join(sorted(units))}")
    usual = {places[0]: meaning for meaning, places in found.items() if places}
    own_names = [usual.get(place, name) for place, name in enumerate(names)]
    return [
        name if name and (place in usual or own_names.count(name) == 1) else f"column_{place + 1}"
        for place, name in enumerate(own_names)
    ]


def name_columns(table: np.ndarray, intensity_first: bool) -> list[str]:
    """For a table with no header: x, y and z come first, or after a point number."""
    whole = [_is_whole(column) for column in table.T]
    leading, steps = [*whole, False].index(False), np.diff(table[:, 0])
    is_rising = len(whole) > 3 and len(steps) > 0 and bool((steps > 0).all())
    is_counter = is_rising and len(steps) > 1 and np.isclose(steps, np.median(steps), 0.1, 0).mean() > 0.8
    first = ["id"] if leading and (is_counter or (is_rising and whole[1:4] == [False] * 3)) else []
    has_codes = len(first) < leading < 3 and whole[leading : leading + 3] == [False] * 3
    if len(table) > 8 and (has_codes or (is_counter and not first)):
        raise ValueError(
            f"it has no header, and x could be column {len(first) + 1} or {max(leading, 1) + 1}; "
            "add a line that names the columns"
        )
    taken = len(first) + 3
    return [*first, *POSITIONS, *name_attributes(table[:, taken:], taken, intensity_first)]


def name_attributes(table: np.ndarray, taken: int, intensity_first: bool = False) -> list[str]:
    """Finds normals and colours among the columns that follow the `taken` ones."""
    names = [f"column_{taken + place + 1}" for place in range(table.shape[1])]
    sample = table[:: len(table) // 10_000 + 1]
    sample = sample[np.isfinite(sample).all(1)].astype(np.float64)
    starts = list(range(len(names) - 2)) if len(sample) else []
    for triple, fits in ((NORMALS, _are_normals), (COLOURS, _are_colours)):
        triples = {start: sample[:, start : start + 3] for start in starts}
        if fitting := [start for start in starts if fits(triples[start])]:
            # Beside an intensity, the colours are the three that rise and fall together.
            likeness = [_least_correlation(triples[k]) + 0.3 * (k == fitting[0]) for k in fitting]
            start = fitting[-1] if intensity_first else fitting[int(np.argmax(likeness))]
            names[start : start + 3] = triple
            starts = [other for other in starts if abs(other - start) > 2]
    if intensity_first and names[:1] == [f"column_{taken + 1}"]:
        names[0] = "intensity"
    return names


def _is_whole(values: np.ndarray) -> bool:
    return np.array_equal(values, np.round(values), equal_nan=True)


def _least_correlation(triple: np.ndarray) -> float:
    scores = (triple - triple.mean(0)) / (triple.std(0) + 1e-9)
    return float((scores.T @ scores).min() / len(scores))


def _are_normals(triple: np.ndarray) -> bool:
    is_unit = np.abs(np.linalg.norm(triple, axis=1) - 1) < 0.008  # two decimals are enough
    return bool(is_unit.mean() > 0.5 and not triple[~is_unit].any())


def _are_colours(triple: np.ndarray) -> bool:
    return bool(triple.min() >= 0 and triple.max() <= (255 if _is_whole(triple) else 1))
