"""FPFH descriptors (Rusu et al., 2009) as Open3D computes them, for training where Open3D is missing."""

import numba
import numpy as np
from scipy.spatial import KDTree

_BINS = 11


def describe(points: np.ndarray, voxel: float, side: np.ndarray) -> np.ndarray:
    """N x 33, with the radii of Open3D's tutorial. Normals are turned towards the direction `side`."""
    gaps, links = KDTree(points).query(points, 100, distance_upper_bound=5 * voxel)
    normals = np.linalg.eigh(_scatter(points, gaps[:, :30], links, 2 * voxel))[1][..., 0]
    return histograms(points, normals * np.where(normals @ side < 0, -1, 1)[:, None], gaps, links)


def _scatter(points: np.ndarray, gaps: np.ndarray, links: np.ndarray, radius: float) -> np.ndarray:
    near = (gaps < radius)[..., None]
    patches = points.take(links[:, : gaps.shape[1]], 0, mode="clip") * near
    spread = (patches - patches.sum(1, keepdims=True) / near.sum(1, keepdims=True)) * near
    return spread.mT @ spread


@numba.njit(cache=True)
def histograms(points: np.ndarray, normals: np.ndarray, gaps: np.ndarray, links: np.ndarray) -> np.ndarray:
    """From each point's neighbours, itself first, as SciPy's tree lists them."""
    own = np.zeros((len(points), 3 * _BINS))
    counts = np.isfinite(gaps).sum(1)
    for i in range(len(points)):
        for k in range(1, counts[i]):
            j = links[i, k]
            for part, angle in enumerate(_angles(points[i], points[j], normals[i], normals[j], gaps[i, k])):
                own[i, part * _BINS + min(max(int(_BINS * (angle + 1) / 2), 0), _BINS - 1)] += 1
        own[i] *= 100 / max(1, counts[i] - 1)
    around = np.zeros_like(own)
    for i in range(len(points)):
        for k in range(1, counts[i]):
            for column in range(3 * _BINS):
                around[i, column] += own[links[i, k], column] / gaps[i, k] ** 2
        around[i] *= 300 / max(1e-300, around[i].sum())
    return own + around


@numba.njit(cache=True)
def _angles(p: np.ndarray, q: np.ndarray, u: np.ndarray, n: np.ndarray, gap: float) -> tuple[float, ...]:
    """Three numbers from -1 to 1, seen from the end whose normal lies nearer the line between the two."""
    x, y, z = (q[0] - p[0]) / gap, (q[1] - p[1]) / gap, (q[2] - p[2]) / gap
    if abs(u[0] * x + u[1] * y + u[2] * z) < abs(n[0] * x + n[1] * y + n[2] * z):
        u, n, x, y, z = n, u, -x, -y, -z
    slope, cosine = u[0] * x + u[1] * y + u[2] * z, u[0] * n[0] + u[1] * n[1] + u[2] * n[2]
    across = np.sqrt(max(1e-12, 1 - slope * slope))
    twist = n[0] * (y * u[2] - z * u[1]) + n[1] * (z * u[0] - x * u[2]) + n[2] * (x * u[1] - y * u[0])
    along = n[0] * x + n[1] * y + n[2] * z - slope * cosine
    return np.arctan2(along / across, cosine) / np.pi, twist / across, slope
