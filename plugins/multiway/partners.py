"""Which scans are worth trying together: by their pooled features, and by where a model puts them."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
from scipy.cluster.vq import kmeans2, vq
from scipy.spatial import KDTree

from o3d_lepard.plugins.multiway.scans import Piece
from o3d_lepard.poses import move
from o3d_lepard.sheet import every_nth

_LEAST_OVERLAP = 0.15
_WORDS = 24
_CHANNELS = 48
_MOST_SAMPLES = 20_000
_PROBES = 100
_NEIGHBOURS = 48  # points of the model, around each probe


def likeness(pieces: Sequence[Piece]) -> np.ndarray:
    """N x N. Each scan's features are pooled about words that are learned from all the scans (VLAD)."""
    features = [piece.encoding["coarse_features"][0] for piece in pieces]
    sample = every_nth(np.concatenate(features), _MOST_SAMPLES).astype(np.float64)
    spreads, axes = np.linalg.eigh(np.cov(sample.T))
    whitening = axes[:, -_CHANNELS:] / np.sqrt(spreads[-_CHANNELS:].clip(min=1e-12))
    words = kmeans2(
        sample @ whitening, every_nth(sample @ whitening, _WORDS), minit="matrix", missing="warn"
    )[0]
    pooled = np.zeros((len(pieces), *words.shape))
    for sums, own in zip(pooled, features, strict=True):
        nearest = vq(points := own @ whitening, words)[0]
        np.add.at(sums, nearest, points - words[nearest])
    pooled /= np.sqrt(np.linalg.norm(pooled, axis=2, keepdims=True) + 1e-9)
    flat = pooled.reshape(len(pieces), -1)
    flat /= np.linalg.norm(flat, axis=1, keepdims=True) + 1e-9
    return flat @ flat.T


def overlaps(
    pieces: Sequence[Piece],
    poses: Mapping[int, np.ndarray],
    voxel: float,
    asked: Container[int] | None = None,
) -> dict[int, dict[int, float]]:
    """For each posed or `asked` scan, the share of it that each other one covers."""
    indices = list(poses)
    spots = [move(pieces[index].spots(voxel), poses[index]) for index in indices]
    owners = np.repeat([*indices, -1], [*map(len, spots), 1])
    tree, found = KDTree(np.concatenate(spots), balanced_tree=False), {}
    for index, own in zip(indices, spots, strict=True):
        if asked is not None and index not in asked:
            continue
        probes = every_nth(own, _PROBES)
        around = np.sort(owners[tree.query(probes, _NEIGHBOURS, distance_upper_bound=0.8 * voxel)[1]], axis=1)
        others, counts = np.unique(around[np.diff(around, axis=1, prepend=-1) > 0], return_counts=True)
        found[index] = dict(zip(others.tolist(), (counts / len(probes)).tolist(), strict=True))
        found[index].pop(index, None)
    return found


def largest[Key](shares: Mapping[Key, float], count: int | None) -> list[Key]:
    """Of the overlaps that are worth a try."""
    enough = (key for key, share in shares.items() if share > _LEAST_OVERLAP)
    return sorted(enough, key=lambda key: -shares[key])[:count]
