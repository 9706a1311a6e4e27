"""An evaluation's progress and its table."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from o3d_lepard.evaluation.scoring import Summary

_COLUMNS = (
    "Pairs",
    "Recall %",
    "Error, degrees",
    "Error, units",
    "Median ms",
    "Mean ms",
    "Trusted and right",
    "Trusted and wrong",
)


def print_table(results: Mapping[str, Mapping[str, Summary]]) -> None:
    """`results` are by set, then by method."""
    table = Table("Set", "Method", box=box.MARKDOWN)
    for column in _COLUMNS:
        table.add_column(column, justify="right")
    for name, summaries in results.items():
        for method, summary in summaries.items():
            cells = (
                (summary.pairs, "d"),
                (100 * summary.recall, ".1f"),
                (summary.median_degrees, ".2f"),
                (summary.median_shift, ".2g"),
                (1000 * summary.median_seconds, ".0f"),
                (1000 * summary.mean_seconds, ".0f"),
                (summary.trusted_right, "d"),
                (summary.trusted_wrong, "d"),
            )
            table.add_row(
                Text(name), method, *("" if value is None else format(value, form) for value, form in cells)
            )
    Console(width=200).print(table)


def print_paper_table(results: Mapping[str, Mapping[str, float]]) -> None:
    """`results` are by set, then by measure."""
    table = Table("Measure", box=box.MARKDOWN)
    for name in results:
        table.add_column(Text(name), justify="right")
    for measure in dict.fromkeys(measure for own in results.values() for measure in own):
        table.add_row(
            measure, *(f"{round(own[measure], 2):g}" if measure in own else "" for own in results.values())
        )
    Console(width=200).print(table)
