"""A pair with a known pose: where it lies, and what it holds once loaded."""

import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from o3d_lepard.errors import InputError
from o3d_lepard.evaluation.pickles import read_arrays
from o3d_lepard.files import read_scan
from o3d_lepard.points import as_points
from o3d_lepard.poses import checked_pose, make_pose, move

type Benchmark = Literal["3DMatch", "4DMatch", "KITTI"]


class KnownPair(NamedTuple):
    source: Path
    target: Path  # the same file, if that holds the whole pair
    truth: np.ndarray  # source into target, unless the file holds it
    information: np.ndarray | None = None  # 6 x 6, for the 3DMatch benchmark's test
    benchmark: Benchmark | None = None  # whose thresholds apply
    consecutive: bool = False


class LoadedPair(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    truth: np.ndarray
    flow: np.ndarray | None = None  # of the source's points, before the pose
    scored_rows: np.ndarray | None = None  # of the source, for NFMR
    features: tuple[np.ndarray, np.ndarray] | None = None

    def true_places(self) -> np.ndarray:
        return move(self.source if self.flow is None else self.source + self.flow, self.truth)


def load_pair(pair: KnownPair) -> LoadedPair:
    try:
        if pair.source.suffix == ".npz":
            with np.load(pair.source) as own, np.load(pair.target) as other:
                return _from_archives(own, other, pair.truth)
        source, target = read_points(pair.source)[0], read_points(pair.target)[0]
    except InputError:
        raise
    except (KeyError, ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {pair.source} with {pair.target}: {error}") from error
    return LoadedPair(
        source, target, _corrected(source, target, pair.truth) if pair.benchmark == "KITTI" else pair.truth
    )


def read_points(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """With a mesh's triangles."""
    if path.suffix == ".pth":
        return as_points(read_arrays(path)), None
    scan = read_scan(path)
    return scan.points, scan.triangles


def _from_archives(own: np.lib.npyio.NpzFile, other: np.lib.npyio.NpzFile, truth: np.ndarray) -> LoadedPair:
    if "s_pc" in own:  # 4DMatch
        source, target, flow = (as_points(own[key]) for key in ("s_pc", "t_pc", "s2t_flow"))
        rows = own["metric_index"].ravel() if "metric_index" in own else None
        return LoadedPair(
            source, target, checked_pose(make_pose(own["rot"], own["trans"].ravel())), flow, rows
        )
    if "xyz0" in own:  # PointDSC's KITTI
        points, features, truth = (
            (own["xyz0"], own["xyz1"]),
            (own["features0"], own["features1"]),
            own["gt_trans"],
        )
    else:
        points, features = (own["xyz"], other["xyz"]), (own["feature"], other["feature"])
    if list(map(len, points)) != list(map(len, features)):
        raise ValueError("its points and its features differ in number")
    return LoadedPair(
        as_points(points[0]),
        as_points(points[1]),
        checked_pose(truth),
        features=(unit_rows(features[0]), unit_rows(features[1])),
    )


def unit_rows(features: np.ndarray) -> np.ndarray:
    features = np.nan_to_num(features)
    return features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-6)


def _corrected(source: np.ndarray, target: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """KITTI's poses come from GPS, and the papers refine them by point-to-point ICP."""
    import small_gicp

    settings = {"downsampling_resolution": 0.05, "max_correspondence_distance": 0.2, "max_iterations": 200}
    return small_gicp.align(target, source, pose, registration_type="ICP", **settings).T_target_source
