"""Progress bars, which show only on a terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.markup import escape
from rich.progress import track


def with_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    console = Console(stderr=True)
    # Drawn between items: a refreshing thread would disturb a benchmark's times.
    return track(
        items, escape(title), total, auto_refresh=False, console=console, disable=not console.is_terminal
    )
