"""What `register_many` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from open3d.pipelines import registration

from o3d_lepard.plugins.multiway.links import Link
from o3d_lepard.plugins.multiway.pose_graph import Poses, build_pose_graph
from o3d_lepard.poses import uncentred


@dataclass(frozen=True, eq=False)
class MultiwayResult:
    """Scans are named by their place in the input."""

    groups: list[list[int]]  # of two scans or more that fit together; the main one first
    unplaced: list[int]  # those that fit with no other
    disputes: list[tuple[int, int]]  # pairs that match well in a way that their group does not allow
    voxel_size: float
    device: str
    surfaces: list[np.ndarray] = field(repr=False)  # each scan thinned, about its centre
    centres: np.ndarray = field(repr=False)
    centred_poses: Poses = field(repr=False)
    links: list[Link] = field(repr=False)
    main: list[int] = field(repr=False)  # the scans with a pose

    @property
    def trusted(self) -> bool:
        """Whether all scans have a place in one model, which nothing disputes."""
        return len(self.main) == len(self.centres) and not self.disputes

    @property
    def poses(self) -> list[np.ndarray | None]:
        """Each scan's into the common frame, or None outside the main group."""
        main = set(self.main)
        return [pose if index in main else None for index, pose in enumerate(self.group_poses)]

    @property
    def group_poses(self) -> list[np.ndarray | None]:
        """Each scan's into the frame of its own group."""
        return [
            uncentred(self.centred_poses[index], centre, np.zeros(3)) if index in self.centred_poses else None
            for index, centre in enumerate(self.centres)
        ]

    @property
    def pose_graph(self) -> registration.PoseGraph:
        """A new one, with a node for each scan that has a pose, in input order."""
        poses = {index: self.centred_poses[index] for index in self.main}
        return build_pose_graph(poses, self.links, dict(enumerate(self.centres)))

    def to_dict(self) -> dict[str, Any]:
        names = "trusted", "groups", "unplaced", "disputes", "voxel_size", "device"
        poses = [None if pose is None else pose.tolist() for pose in self.poses]
        return {"poses": poses} | {name: getattr(self, name) for name in names}
