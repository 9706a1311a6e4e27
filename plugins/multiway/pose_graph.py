"""Open3D's pose graph, from links between centred surfaces."""

from collections.abc import Iterable, Mapping

import numpy as np
import open3d as o3d
from open3d.pipelines import registration

from o3d_lepard.plugins.multiway.links import Link, link_gap
from o3d_lepard.poses import exactly_rigid, rescale, uncentred
from o3d_lepard.scores import information_matrix

type Poses = dict[int, np.ndarray]  # by scan: from its centred surface into its group's frame


def build_pose_graph(
    poses: Poses, links: Iterable[Link], centres: Mapping[int, np.ndarray] | None = None, unit: float = 1.0
) -> registration.PoseGraph:
    """With a node for each of the `poses`, in their order. With `centres`, it is for the scans as given."""
    graph, nodes = registration.PoseGraph(), {index: node for node, index in enumerate(poses)}
    centres = centres or dict.fromkeys(poses, np.zeros(3))
    for index, pose in poses.items():
        graph.nodes.append(
            registration.PoseGraphNode(rescale(uncentred(pose, centres[index], np.zeros(3)), 1 / unit))
        )
    for source, target, pose, confidence, probes, shared in links:
        if source in nodes and target in nodes:
            pose = rescale(uncentred(pose, centres[source], centres[target]), 1 / unit)
            information = information_matrix((probes + centres[source]) / unit) * shared / len(probes)
            graph.edges.append(
                registration.PoseGraphEdge(nodes[source], nodes[target], pose, information, True, confidence)
            )
    return graph


def relaxed(poses: Poses, links: list[Link], voxel: float) -> Poses:
    """Optimises with a wide tolerance first, or a link that closes a long loop would count as wrong."""
    if (gap := max((link_gap(link, poses) for link in links if link.source in poses), default=0)) > voxel:
        poses = optimised(poses, links, 2 * gap)
    return optimised(poses, links, voxel / 2)


def optimised(poses: Poses, links: Iterable[Link], tolerance: float) -> Poses:
    """A link that stays further off than about `tolerance` loses its weight."""
    if len(poses) < 2:
        return poses
    graph = build_pose_graph(poses, (link._replace(confidence=1.0) for link in links), unit=tolerance)
    option = registration.GlobalOptimizationOption(1.0, edge_prune_threshold=0, reference_node=0)
    criteria = registration.GlobalOptimizationConvergenceCriteria()
    criteria.min_relative_residual_increment = 1e-4
    with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
        registration.global_optimization(
            graph, registration.GlobalOptimizationLevenbergMarquardt(), criteria, option
        )
    return {
        index: exactly_rigid(rescale(np.array(node.pose), tolerance))
        for index, node in zip(poses, graph.nodes, strict=True)
    }
