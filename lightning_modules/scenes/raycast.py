"""Rays against boxes, ellipsoids, cylinders and rounded lumpy boxes."""

import numpy as np
from numba import njit

BOX, BALL, TUBE, SOFT = range(4)

SOLID = np.dtype(
    [
        ("centre", float, 3),
        ("rotation", float, (3, 3)),
        ("half", float, 3),
        ("kind", int),
        # These three shape SOFT solids, relative to the smallest half size.
        ("rounding", float),
        ("bump_size", float),
        ("bump_rate", float),
    ]
)

type Vector = tuple[float, float, float]


@njit(cache=True, fastmath=True)
def _into_solid(rotation: np.ndarray, x: float, y: float, z: float) -> Vector:
    return (
        x * rotation[0, 0] + y * rotation[1, 0] + z * rotation[2, 0] + 1e-12,  # never exactly along a face
        x * rotation[0, 1] + y * rotation[1, 1] + z * rotation[2, 1] + 1e-12,
        x * rotation[0, 2] + y * rotation[1, 2] + z * rotation[2, 2] + 1e-12,
    )


@njit(cache=True, fastmath=True)
def _box_span(eye: Vector, ray: Vector, half: Vector) -> tuple[float, float]:
    enter, leave = -1e30, 1e30
    for axis in range(3):
        middle, reach = -eye[axis] / ray[axis], abs(half[axis] / ray[axis])
        enter, leave = max(enter, middle - reach), min(leave, middle + reach)
    return enter, leave


@njit(cache=True, fastmath=True)
def _round_span(eye: Vector, ray: Vector, half: Vector, axes: int) -> tuple[float, float]:
    """Through an ellipsoid (three axes) or an endless cylinder (two)."""
    a, b, c = 0.0, 0.0, -1.0
    for axis in range(axes):
        start, step = eye[axis] / half[axis], ray[axis] / half[axis]
        a, b, c = a + step * step, b + start * step, c + start * start
    if b * b < a * c:
        return 1e30, -1e30
    root = np.sqrt(b * b - a * c)
    return (-b - root) / a, (-b + root) / a


@njit(cache=True, fastmath=True)
def _march_soft(
    eye: Vector, ray: Vector, half: Vector, shape: Vector, phase: float, span: tuple[float, float]
) -> float:
    """Steps along the ray by the distance to the surface."""
    smallest = min(half)
    rounding, bump, rate = shape[0] * smallest, shape[1] * smallest, shape[2] / smallest
    travelled = max(span[0], 0.0)
    for _ in range(14):
        x, y, z = eye[0] + travelled * ray[0], eye[1] + travelled * ray[1], eye[2] + travelled * ray[2]
        u, v, w = abs(x) - half[0] + rounding, abs(y) - half[1] + rounding, abs(z) - half[2] + rounding
        gap = np.sqrt(max(u, 0) ** 2 + max(v, 0) ** 2 + max(w, 0) ** 2) + min(max(u, v, w), 0) - rounding
        ripple = np.sin(rate * (x + 0.4 * z) + phase) * np.sin(
            rate * (0.2 * x + 0.7 * y - 0.5 * z) + 2 * phase
        )
        gap += bump * (1 + ripple)
        travelled += gap
        if gap < 0.02 * smallest or travelled > span[1]:
            break
    return travelled


@njit(cache=True, fastmath=True)
def cast(eye: np.ndarray, rays: np.ndarray, solids: np.ndarray, far: float) -> tuple[np.ndarray, np.ndarray]:
    """The range along each unit ray, and the index of the solid that it hits, or -1."""
    ranges, hits = np.full(len(rays), far), np.full(len(rays), -1)
    for index in range(len(solids)):
        solid = solids[index]
        rotation, kind = solid["rotation"], solid["kind"]
        half = (solid["half"][0], solid["half"][1], solid["half"][2])
        shape = (solid["rounding"], solid["bump_size"], solid["bump_rate"])
        x, y, z = solid["centre"] - eye
        local_eye = _into_solid(rotation, -x, -y, -z)
        # Only rays within the cone around the solid's bounding sphere can hit it.
        clearance = x * x + y * y + z * z - half[0] ** 2 - half[1] ** 2 - half[2] ** 2
        cone = np.sqrt(clearance) if clearance > 0 else -1e30
        for r in range(len(rays)):
            if rays[r, 0] * x + rays[r, 1] * y + rays[r, 2] * z < cone:
                continue
            ray = _into_solid(rotation, rays[r, 0], rays[r, 1], rays[r, 2])
            enter, leave = _box_span(local_eye, ray, half)
            if enter > leave or leave < 0 or enter > ranges[r]:
                continue
            if kind == SOFT:
                enter = _march_soft(local_eye, ray, half, shape, 100 * shape[0], (enter, leave))
            elif kind != BOX:
                span = _round_span(local_eye, ray, half, 3 if kind == BALL else 2)
                enter, leave = max(enter, span[0]), min(leave, span[1])
            if 0 < enter <= leave and enter < ranges[r]:
                ranges[r], hits[r] = enter, index
    return ranges, hits
