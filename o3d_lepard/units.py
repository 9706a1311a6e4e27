"""Finds out whether two clouds that do not fit would do so in one unit."""

from collections.abc import Callable

import numpy as np

from o3d_lepard.cloud import PreparedCloud

_FACTORS = {
    2.54: "centimetres and inches",
    1 / 0.3048: "feet and metres",
    10: "millimetres and centimetres",
    12: "inches and feet",
    25.4: "millimetres and inches",
    30.48: "centimetres and feet",
    1 / 0.0254: "inches and metres",
    100: "centimetres and metres",
    304.8: "millimetres and feet",
    1000: "millimetres and metres",
}
_MOST_MISFIT = 1.7  # between a factor and the ratio of the clouds' sizes
_MOST_TRIED = 2
OTHER_UNIT_RATIO = 8  # of widths, beyond which one unit is unlikely


def unit_trouble(
    source: PreparedCloud, target: PreparedCloud, fits: Callable[[np.ndarray, np.ndarray], bool]
) -> str | None:
    """The reason in plain words, if there is any."""
    ratio = source.surface.voxel_for(150) / target.surface.voxel_for(150)
    larger, excess = ("source", ratio) if ratio > 1 else ("target", 1 / ratio)
    misfits = {factor: max(factor / excess, excess / factor) for factor in _FACTORS}
    for factor in sorted(misfits, key=misfits.__getitem__)[:_MOST_TRIED]:
        scale = 1 / factor if ratio > 1 else factor
        if misfits[factor] < _MOST_MISFIT and fits(source.surface.points * scale, target.surface.points):
            return (
                f"the two clouds seem to be in different units, such as {_FACTORS[factor]}: "
                f"they fit once the {larger} is divided by {factor:.5g}"
            )
    if excess > OTHER_UNIT_RATIO:
        return (
            f"the two clouds seem to be in different units, or else the {larger} needs cropping: "
            f"it is about {excess:,.0f} times as wide as the other"
        )
    return None
