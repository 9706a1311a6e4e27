"""Writes small folders in the layouts of the papers' data sets, from one pair of scans."""

import pickle

import numpy as np
import open3d as o3d
import torch
from helpers import cloud

from o3d_lepard.evaluation import peers
from o3d_lepard.poses import make_pose, move

INFORMATION = np.diag([1.0, 1, 1, 4, 4, 4]) * 5000


def make(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_log(path, records):
    rows = (
        f"{i} {j} 9\n" + "\n".join("\t".join(map(str, row)) for row in m) for (i, j), m in records.items()
    )
    make(path).write_text("\n".join(rows))


def described(points):
    thinned = peers.with_normals(np.array(points), 0.05)
    thinned.orient_normals_towards_camera_location(points.mean(0))
    return np.float32(thinned.points), np.float32(peers.fpfh(thinned, 0.05).data.T)


def official(folder, source, target, truth):
    """Scene a has a consecutive pair and another; scene b has one pair, listed with a wrong pose."""
    wrong = make_pose(shift=(1, 0, 0)) @ truth
    for scene, poses in {"a": {(0, 1): truth, (0, 2): truth}, "b": {(0, 2): wrong}}.items():
        write_log(folder / f"gt_result/{scene}-evaluation/gt.log", poses)
        write_log(folder / f"gt_result/{scene}-evaluation/gt.info", dict.fromkeys(poses, INFORMATION))
        for index, points in enumerate([target, source, source]):
            o3d.io.write_point_cloud(make(folder / f"fragments/{scene}/cloud_bin_{index}.ply"), cloud(points))


def official_described(folder, source, target, truth):
    official(folder, source, target, truth)
    for path in list(folder.glob("fragments/*/*.ply")):
        xyz, feature = described(target if path.stem.endswith("0") else source)
        np.savez(path.with_name(f"{path.stem}_fcgf.npz"), xyz=xyz, feature=feature)
        path.unlink()


def predator(folder, source, target, truth):
    torch.save(source, make(folder / "test/a/cloud_bin_2.pth"))
    torch.save(target, folder / "test/a/cloud_bin_0.pth", _use_new_zipfile_serialization=False)
    write_log(folder / "benchmarks/3DLoMatch/a/gt.info", {(0, 2): INFORMATION})
    for name, count in {"train_info": 2, "val_info": 1, "3DMatch": 1, "3DLoMatch": 1}.items():
        one = {"src": "test/a/cloud_bin_2.pth", "tgt": "test/a/cloud_bin_0.pth", "rot": truth[:3, :3]}
        one |= {"trans": truth[:3, 3:]} | ({"gt_cov": INFORMATION} if name == "3DMatch" else {})
        (folder / f"{name}.pkl").write_bytes(
            pickle.dumps({key: np.array([own] * count) for key, own in one.items()})
        )


def deforming(folder, source, target, truth):
    """At 0.4 of the size, for 4DMatch's smaller cell."""
    bend = 0.01 * np.sin(source[:, ::-1])
    arrays = {"s_pc": 0.4 * source - bend, "t_pc": 0.4 * target, "s2t_flow": bend, "rot": truth[:3, :3]}
    near = np.asarray(cloud(move(source, truth)).compute_point_cloud_distance(cloud(target))) < 0.05
    arrays |= {"trans": 0.4 * truth[:3, 3:], "metric_index": np.flatnonzero(near)[None, ::20]}
    for name in (
        "train/a/cam1_0_cam2_5",
        "train/b/cam1_0_cam2_5",
        "val/c/cam1_0_cam2_5",
        "4DMatch/d/cam1_0_cam2_5",
    ):
        np.savez(make(folder / f"split/{name}.npz"), **arrays)


def described_fragments(folder, source, target, truth):
    for scene in "ab":
        make(folder / f"threedmatch/{scene}@seq-01-0.30.txt").write_text(
            f"{scene}0.npz {scene}1.npz 0.5\n" * 2
        )
        for index, points in enumerate([move(source, truth), target]):
            xyz, feature = described(points)
            np.savez(make(folder / f"threedmatch_feat/{scene}{index}_fcgf.npz"), xyz=xyz, feature=feature)


def described_pairs(folder, source, target, truth):
    """At 6 times the size, for KITTI's thresholds."""
    (xyz0, features0), (xyz1, features1) = described(source), described(target)
    arrays = {"xyz0": 6 * xyz0, "xyz1": 6 * xyz1, "gt_trans": make_pose(truth[:3, :3], 6 * truth[:3, 3])}
    for name in "train/drive0-pair0_9", "train/drive0-pair10_19", "val/drive6-pair0_9", "test/drive8-pair0_9":
        np.savez(make(folder / f"fcgf_{name}.npz"), features0=features0, features1=features1, **arrays)


def odometry(folder, source, target, truth):
    """A camera that goes 4 m a frame along its z, the LiDAR's x. The true steps are 3 cm longer."""
    for sequence in 0, 6, 8:
        poses = [make_pose(shift=(0, 0, 4 * frame))[:3].ravel() for frame in range(7)]
        np.savetxt(make(folder / f"poses/{sequence:02}.txt"), poses)
        for frame in range(7):
            points = 6 * (target if frame % 3 else move(source, truth)) - (4.03 * frame, 0, 0)
            rows = np.float32(np.c_[points, np.zeros(len(points))])
            rows.tofile(make(folder / f"sequences/{sequence:02}/velodyne/{frame:06}.bin"))
