"""How a text file spells its rows, worked out from the first few."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_SEPARATORS = ";", "\t", "|", ",", None  # None is any white space
_NUMBER = (
    r"[-+]?(?:(?:\d{{1,3}}(?:[{1}]\d{{3}})+(?={0}|$)|\d+)(?:{0}\d*)?|{0}\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf).*"
)
_NUMBERS = {
    mark: re.compile(_NUMBER.format(re.escape(mark), f"{other}' \xa0\u202f\u2019\ufffd"), re.IGNORECASE)
    for mark, other in (".,", ",.")
}
_GROUPED = re.compile(r"-?(0|[1-9]\d{0,2}([,.]\d{3})?)")


class Dialect(NamedTuple):
    separator: str | None
    decimal_mark: str

    def cells(self, line: str) -> list[str]:
        row = csv.reader(
            [line if self.separator else " ".join(line.split())], delimiter=self.separator or " "
        )
        return [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in next(row, [])]

    def is_number(self, cell: str) -> bool:
        return bool(_NUMBERS[self.decimal_mark].fullmatch(cell))

    def is_point(self, cells: Sequence[str]) -> bool:
        return sum(map(self.is_number, cells)) >= 3

    def number(self, cell: str) -> float:
        """An empty cell is NaN."""
        cell = cell.strip().replace("(ind)", "") or "nan"
        if not self.is_number(cell):
            raise ValueError(f"{cell!r} is no number")
        return float(re.sub(f"[^-+\\w{self.decimal_mark}]", "", cell).replace(",", "."))


def find_dialect(lines: Sequence[str]) -> Dialect:
    """The one under which the most lines are points of one width, with the fewest broken numbers."""

    def merit(dialect: Dialect) -> tuple[int, int, int]:
        rows = list(filter(dialect.is_point, map(dialect.cells, lines)))
        alike = max(Counter(map(len, rows)).values(), default=0)
        others = [cell for row in rows for cell in row if not dialect.is_number(cell)]
        return len(rows), -sum(bool(re.fullmatch(r"[-+\d.,;|\se]+", cell)) for cell in others), alike

    options = [Dialect(separator, mark) for separator in _SEPARATORS for mark in ".,"]
    dialect = max(options, key=merit)
    rows = list(filter(dialect.is_point, map(dialect.cells, lines)))
    if not rows:
        raise ValueError(f"no line at its start has three numbers; it begins with {lines[0].strip()[:60]!r}")
    return _settle_commas(dialect, rows)


def _settle_commas(dialect: Dialect, rows: list[list[str]]) -> Dialect:
    cells = [cell for row in rows for cell in row[:6] if dialect.is_number(cell)]
    positions = [cell for row in rows for cell in row[:3] if dialect.is_number(cell)]
    # Where commas mark decimals, points group digits, and ; parts the columns.
    marked = [cell for cell in positions if "," in cell or ("." in cell and dialect.separator == ";")]
    if all(map(_GROUPED.fullmatch, positions)) and 0 < len(marked) < len(positions):
        raise ValueError(
            f"the mark in {marked[0]} could be for decimals or thousands; save it without grouping"
        )
    if any("." in cell for cell in cells):
        return dialect
    if dialect.separator == "," and any(re.fullmatch(r"0\d+", cell) for row in rows for cell in row[1:6:2]):
        raise ValueError("its commas seem to mark both decimals and columns; save it with ; between columns")
    return dialect._replace(decimal_mark=",") if any("," in cell for cell in cells) else dialect
