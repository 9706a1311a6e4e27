"""What the subcommands share."""

from typing import Annotated, Literal

from typer import Option

BAD_INPUT, UNSURE = 2, 3

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto takes CUDA where it works.")]
Effort = Annotated[Literal["fast", "auto", "thorough"], Option(help="auto tries harder until it is sure.")]
Matcher = Annotated[str, Option(help="lepard, fpfh, a plugin's name or a model's path.")]
Estimator = Annotated[
    str, Option(help="auto, pointdsc, spectral, ransac, fgr, a plugin's name or a model's path.")
]
Threads = Annotated[int | None, Option(min=1, help="The most CPU threads.", show_default="all cores")]
