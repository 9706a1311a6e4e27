"""The `evaluate` subcommand."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from o3d_lepard.errors import InputError
from o3d_lepard.options import AsJson, Device, Effort, Estimator, Matcher

_MAX_DEGREES = 5.0


def evaluate(
    folder: Annotated[Path, Argument(help="With pairs.json, or laid out as 3DMatch, 4DMatch or KITTI.")],
    pairs: Annotated[
        int | None, Option(min=1, help="Take a fixed sample of each set.", show_default="all")
    ] = None,
    max_degrees: Annotated[
        float, Option(min=0, help="The rotation error of a right pose (pairs.json).")
    ] = _MAX_DEGREES,
    max_shift: Annotated[
        float | None, Option(min=0, help="Its shift error (pairs.json).", show_default="a coarse voxel")
    ] = None,
    peer: Annotated[bool, Option(help="Also run Open3D's FPFH + RANSAC + ICP.")] = True,
    peer_voxel: Annotated[float | None, Option(min=0, help="Its voxel size.", show_default="derived")] = None,
    paper: Annotated[
        bool, Option("--paper", help="Follow the papers' protocols, and print their measures.")
    ] = False,
    merge: Annotated[
        bool, Option("--merge", help="Merge each scene, and score its pairs by the global poses.")
    ] = False,
    as_json: AsJson = False,
    effort: Effort = "auto",
    matcher: Matcher = "lepard",
    estimator: Estimator = "auto",
    device: Device = "auto",
) -> None:
    """Reports recall, errors and times on scans with known poses."""
    from o3d_lepard.evaluation import datasets, paper_tables, report, scoring, warps
    from o3d_lepard.progress import with_progress

    if 0 in (max_degrees, max_shift, peer_voxel):
        raise InputError("--max-degrees, --max-shift and --peer-voxel must be more than 0")
    given = {
        "--pairs": pairs is not None,
        "--max-degrees": max_degrees != _MAX_DEGREES,
        "--max-shift": max_shift is not None,
        "--peer-voxel": peer_voxel is not None,
        "--merge": merge,
        "--effort": effort != "auto",
        "--estimator": estimator != "auto",
    }

    def allow_only(job: str, *allowed: str) -> None:
        if idle := [name for name, is_given in given.items() if is_given and name not in allowed]:
            raise InputError(f"{', '.join(idle)} would do nothing with {job}")

    if paper:
        allow_only("--paper", "--pairs", "--estimator")
        sets, tables = (
            datasets.require_sets(folder, matcher if matcher in paper_tables.DESCRIPTORS else None),
            {},
        )
        for name in datasets.tested(sets):
            chosen = with_progress(scoring.sample_pairs(sets[name], pairs), name)
            tables[name] = paper_tables.paper_table(chosen, matcher, estimator, device)
        return print(json.dumps(tables)) if as_json else report.print_paper_table(tables)
    sets = datasets.find_sets(folder)
    if any(known[0].benchmark == "4DMatch" for known in sets.values()):
        allow_only("shapes that bend", "--pairs")
        every = scoring.sample_pairs([pair for known in sets.values() for pair in known], pairs)
        tables = warps.warp_tables(with_progress(every, "Warping"), matcher=matcher, device=device)
        return print(json.dumps(tables)) if as_json else report.print_paper_table(tables)
    if merge:
        from o3d_lepard.plugins.multiway import evaluation, pipeline

        allow_only("--merge", "--merge", "--max-degrees", "--max-shift")
        whole = datasets.require_sets(folder)
        tables = evaluation.merge_tables(
            {name: whole[name] for name in sets},
            lambda scans: pipeline.register_many(scans, matcher=matcher, device=device).poses,
            scoring.Protocol(max_degrees, max_shift),
        )
        return print(json.dumps(tables)) if as_json else report.print_paper_table(tables)
    methods = scoring.standard_methods(
        peer, effort=effort, matcher=matcher, estimator=estimator, device=device
    )
    protocol, results = scoring.Protocol(max_degrees, max_shift, peer_voxel), {}
    for name, known in sets.items():
        chosen = with_progress(scoring.sample_pairs(known, pairs), name)
        outcomes = scoring.run_methods(chosen, methods, protocol)
        results[name] = {method: scoring.summarise(own) for method, own in outcomes.items()}
    return print(json.dumps(results, default=asdict)) if as_json else report.print_table(results)
