"""The folders of the papers' data sets. Each function gives the sets that it finds there, by name."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from o3d_lepard.errors import InputError
from o3d_lepard.evaluation.known_pairs import KnownPair
from o3d_lepard.evaluation.pickles import read_arrays
from o3d_lepard.pose_file import read_log, read_trajectory
from o3d_lepard.poses import checked_pose, make_pose

type Sets = dict[str, list[KnownPair]]

_KITTI_SEQUENCES = {"train": range(6), "val": range(6, 8), "KITTI": range(8, 11)}
_KITTI_LEFT_OUT = 8, 15, 58
# The papers use this one calibration for all sequences.
_LIDAR_TO_CAMERA = np.array(
    [
        [0.007533745, -0.9999714, -0.000616602, -0.004069766],
        [0.01480249, 0.0007280733, -0.9998902, -0.07631618],
        [0.9998621, 0.00752379, 0.01480755, -0.2717806],
        [0, 0, 0, 1],
    ]
)


def fragments(folder: Path, descriptor: str | None) -> Sets:
    """3DMatch's test scenes, with the poses in gt_result/, or in benchmarks/ as Predator has them."""
    logs = {
        log: ("3DMatch", log.parent.name.removesuffix("-evaluation"))
        for log in folder.glob("gt_result/*/gt.log")
    }
    logs |= {log: log.parts[-3:-1] for log in folder.glob("benchmarks/*/*/gt.log")}  # type: ignore[misc]
    sets, ending = defaultdict(list), f"_{descriptor}.npz"
    ending = ending if any(folder.glob(f"fragments/*/*{ending}")) else ".ply"
    for log, (name, scene) in sorted(logs.items()) if (folder / "fragments").is_dir() else ():
        information = read_log(log.with_suffix(".info"), 6)
        for (j, i), truth in read_log(log, 4).items():
            if (j, i) not in information:
                raise InputError(f"{log.with_suffix('.info')} has no record for the pair {j} {i}")
            source, target = (folder / "fragments" / scene / f"cloud_bin_{k}{ending}" for k in (i, j))
            sets[name].append(KnownPair(source, target, truth, information[j, i], "3DMatch", i - j <= 1))
    return sets


def predator(folder: Path, descriptor: str | None) -> Sets:
    """Its lists, such as train_info.pkl and 3DLoMatch.pkl, beside the folders that they name."""
    sets = {}
    for path in sorted(folder.glob("*.pkl")):
        name, listing = path.stem.removesuffix("_info"), read_arrays(path)
        try:
            sets[name] = list(_predator_pairs(folder, name, listing))
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not one of Predator's lists of pairs: {error!r}") from error
    return sets


def deforming(folder: Path, descriptor: str | None) -> Sets:
    """4DMatch's splits, or just one of them: a folder of subjects, each with its pairs."""
    sets, loose = defaultdict(list), sorted(folder.glob("*/*.npz"))
    for path in sorted(folder.glob("split/*/*/*.npz")) or (loose if loose and _has_flow(loose[0]) else ()):
        sets[path.resolve().parts[-3]].append(KnownPair(path, path, np.eye(4), benchmark="4DMatch"))
    return sets


def _has_flow(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        raise InputError(f"cannot read {path}: it is damaged, or is not a NumPy archive")
    with zipfile.ZipFile(path) as archive:
        return "s2t_flow.npy" in archive.namelist()


def described_pairs(folder: Path, descriptor: str | None) -> Sets:
    """PointDSC's files for KITTI, one for each pair."""
    sets = defaultdict(list)
    for path in sorted(folder.glob(f"{descriptor}_*/drive*.npz")):
        name = path.parent.name.removeprefix(f"{descriptor}_").replace("test", "KITTI")
        sets[name].append(KnownPair(path, path, np.eye(4), benchmark="KITTI"))
    return sets


def described_fragments(folder: Path, descriptor: str | None) -> Sets:
    """PointDSC's training fragments, which share one frame. Every tenth scene's list is for validation."""
    sets, listings = defaultdict(list), sorted(folder.glob("threedmatch/*0.30.txt"))
    scenes = sorted({listing.name.partition("@")[0] for listing in listings})
    for listing in listings if descriptor else ():
        name = "val" if len(scenes) > 1 and listing.name.partition("@")[0] in scenes[::10] else "train"
        for words in filter(None, map(str.split, listing.read_text("utf-8-sig").splitlines())):
            if len(words) < 2:
                raise InputError(f"{listing} has a line with no two file names: {words[0]}")
            source, target = (
                f"threedmatch_feat/{w.removesuffix('.npz')}_{descriptor}.npz" for w in words[:2]
            )
            sets[name].append(KnownPair(folder / source, folder / target, np.eye(4), benchmark="3DMatch"))
    return sets


def odometry(folder: Path, descriptor: str | None) -> Sets:
    """KITTI's sweeps, in pairs that are just under 10 m apart."""
    sets = defaultdict(list)
    for name, sequences in _KITTI_SEQUENCES.items():
        for sequence in sequences:
            if (sweeps := folder / f"sequences/{sequence:02}/velodyne").is_dir():
                poses = [*read_trajectory(folder / f"poses/{sequence:02}.txt").values()] @ _LIDAR_TO_CAMERA
                for a, b in _frames_apart((poses @ np.linalg.inv(_LIDAR_TO_CAMERA))[:, :3, 3]):
                    if (sequence, a, b) != _KITTI_LEFT_OUT:
                        truth = np.linalg.inv(poses[b]) @ poses[a]
                        sets[name].append(
                            KnownPair(
                                sweeps / f"{a:06}.bin", sweeps / f"{b:06}.bin", truth, benchmark="KITTI"
                            )
                        )
    return sets


LAYOUTS = fragments, predator, deforming, described_pairs, described_fragments, odometry


def _predator_pairs(folder: Path, name: str, listing: dict) -> Iterator[KnownPair]:
    """Lepard's lists hold the information matrices. For Predator's own they are in benchmarks/."""
    logs = {log.parent.name: read_log(log, 6) for log in folder.glob(f"benchmarks/{name}/*/gt.info")}
    for index, names in enumerate(zip(listing["src"], listing["tgt"], strict=True)):
        source, target = (folder / str(own) for own in names)
        i, j = (int(path.stem.rpartition("_")[2]) for path in (source, target))
        truth = checked_pose(make_pose(listing["rot"][index], np.ravel(listing["trans"][index])))
        information = (
            listing["gt_cov"][index] if "gt_cov" in listing else logs.get(source.parent.name, {}).get((j, i))
        )
        yield KnownPair(source, target, truth, information, "3DMatch", abs(i - j) <= 1)


def _frames_apart(places: np.ndarray) -> Iterator[tuple[int, int]]:
    first = 0
    while first < len(places):
        (far,) = np.nonzero(np.linalg.norm(places[first : first + 100] - places[first], axis=1) > 10)
        if len(far) and far[0] > 1:
            yield first, first + int(far[0]) - 1
        first += int(far[0]) if len(far) else 1
