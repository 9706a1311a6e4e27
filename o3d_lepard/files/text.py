"""Tables of points as scanners, CloudCompare and spreadsheets save them: XYZ, PTS, ASC, TXT and CSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from o3d_lepard.files.columns import POSITIONS, Scan, check_count, narrowed, unstacked
from o3d_lepard.files.dialect import Dialect, find_dialect
from o3d_lepard.files.naming import UNIT, meanings, name_columns
from o3d_lepard.files.rows import one_word

_SAMPLE_BYTES = 1 << 16
_SAMPLE_LINES = 200
_BLOCK = 20_000  # lines
_BLANK = ' \t\r\n,;|"\x1a\ufeff'
_COMMENT = "#/%"
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")

type Line = tuple[int, str]  # with its number


class Table(NamedTuple):
    values: np.ndarray
    names: list[str] | None  # if a header gives them


def read(path: Path) -> Scan:
    counted = path.suffix.lower() == ".pts"
    values, names = read_table(path, counted)
    names = names or name_columns(values, intensity_first=counted)
    if not set(POSITIONS) <= set(names):
        raise ValueError("a column that its header calls x, y or z holds no numbers")
    columns = unstacked(values, names)
    return Scan(columns | {n: narrowed(columns[n], "u1", "u2", "i4") for n in names if n not in POSITIONS})


def read_table(path: Path, counted: bool = False) -> Table:
    """`counted` files give the number of rows before each block of them."""
    with path.open("rb") as binary:
        guess = charset_normalizer.from_bytes(
            binary.read(_SAMPLE_BYTES), cp_isolation=["utf_8", "utf_16"]
        ).best()
    with path.open(encoding=guess.encoding if guess else "utf_8", errors="replace") as file:
        lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1) if line.strip(_BLANK))
        sample = list(islice(lines, _SAMPLE_LINES))
        dialect = find_dialect([line for _, line in sample if not _is_comment(line)] or [""])
        start = _first_point(sample, dialect)
        rows = _Rows(dialect, [dialect.cells(line) for _, line in sample[start:] if not _is_comment(line)])
        values = rows.parse(chain(sample[start:], lines), counted)
    preamble = [line for _, line in sample[:start]]
    counted |= any(line.startswith("//X") for line in preamble)  # CloudCompare's
    if promised := rows.promised + sum(int(line) for line in preamble[-2:] if counted and _is_count(line)):
        check_count(promised, len(values))
    return Table(values, rows.names(preamble))


def write(scan: Scan, path: Path) -> None:
    """With a header, and with all the digits that each value needs."""
    columns, is_csv = scan.columns, path.suffix.lower() == ".csv"
    # A spreadsheet would take a name that starts with = for a formula.
    names = [one_word(name).lstrip("=+-@") for name in columns]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("" if is_csv else "# ")
        writer = csv.writer(file, delimiter="," if is_csv else " ", lineterminator="\n")
        writer.writerow(names)
        for start in range(0, len(columns["x"]), _BLOCK):
            writer.writerows(
                zip(*(own[start : start + _BLOCK].tolist() for own in columns.values()), strict=True)
            )


class _Rows:
    """The rows' shape. Columns of words, such as labels, are left out."""

    def __init__(self, dialect: Dialect, sample: list[list[str]]) -> None:
        rows = list(filter(dialect.is_point, sample))
        self._dialect, self._width, self.promised = dialect, len(rows[0]), 0
        filled = [[row[k] for row in rows if len(row) > k and row[k]] for k in range(self._width)]
        self._numeric = [k for k, own in enumerate(filled) if 2 * sum(map(dialect.is_number, own)) > len(own)]
        self._row = np.dtype([(str(k), "f8" if k in self._numeric else "U1") for k in range(self._width)])

    def parse(self, lines: Iterable[Line], counted: bool) -> np.ndarray:
        blocks, count = [], 0
        for block in batched(lines, _BLOCK):
            try:
                blocks.append(self._parse_plain(block))
            except ValueError:
                blocks.append(np.reshape(list(self._parse_odd(block, counted)), (-1, len(self._numeric))))
            count += len(blocks[-1])
            check_count(count, count)
        return np.concatenate(blocks)

    def names(self, preamble: list[str]) -> list[str] | None:
        """From the last line before the points that names x, y and z."""
        for line in reversed(preamble):
            text = line.strip("\r\n").lstrip(_COMMENT + " ")
            spellings = [self._dialect.cells(text), Dialect(",", ".").cells(text), UNIT.sub("", text).split()]
            headers = [names for cells in spellings if (names := meanings(cells))]
            for names in headers:
                if max(self._numeric) < len(names) <= self._width:
                    return [names[place] for place in self._numeric]
            # A title may mention x, y and z too, among other words.
            if headers and line is preamble[-1] and set(POSITIONS) & {*headers[0][:2]}:
                if headers[0][:3] == list(POSITIONS) and len(headers[0]) < self._width != 2 * len(headers[0]):
                    return None
                raise ValueError(
                    f"its header names {len(headers[0])} columns, and its rows have {self._width}"
                )
        last = self._dialect.cells(preamble[-1]) if preamble and not _is_comment(preamble[-1]) else []
        # Words apart by spaces may be a title.
        if self._dialect.separator and len(last) == self._width and all(last) and len(self._numeric) > 3:
            raise ValueError(f"its header does not say which are x, y and z: {', '.join(last)}")
        return None

    def _parse_plain(self, block: Iterable[Line]) -> np.ndarray:
        separator, mark = self._dialect
        texts = [line for _, line in block]
        if mark == ",":
            if separator == "," or any("." in line for line in texts):
                raise ValueError("the commas need a closer look")
            texts = [line.replace(",", ".") for line in texts]
        rows = np.loadtxt(texts, self._row, delimiter=separator, quotechar='"', comments=None, ndmin=1)
        return np.stack([rows[str(place)] for place in self._numeric], 1)

    def _parse_odd(self, block: Iterable[Line], counted: bool) -> Iterator[list[float]]:
        """Slowly, for blocks with comments, empty cells, grouped digits or a fault to name."""
        for number, line in block:
            cells = self._dialect.cells(line)
            if counted and _is_count(line):
                self.promised += int(line)
            elif not _is_comment(line):
                if len(cells) <= max(self._numeric) or any(cells[self._width :]):
                    raise ValueError(
                        f"line {number} has {len(cells)} values, and the others have {self._width}"
                    )
                try:
                    yield [self._dialect.number(cells[place]) for place in self._numeric]
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from None


def _first_point(sample: list[Line], dialect: Dialect) -> int:
    """A title may hold three numbers too, but not where most lines have them. A faulty point is no title."""
    rows = [[] if _is_comment(line) else dialect.cells(line) for _, line in sample]
    shapes = [tuple(map(dialect.is_number, row)) for row in rows]
    usual = max((shape for shape in shapes if sum(shape) >= 3), key=shapes.count)

    def is_point(shape: tuple[bool, ...]) -> bool:
        return shape[:3] == (True,) * 3 or (len(shape) == len(usual) and sum(shape) >= sum(usual) - 1)

    first = next(index for index, shape in enumerate(shapes) if is_point(shape))
    # pandas heads columns that have no names with their numbers.
    headings = [cell for cell in rows[first] if cell]
    return first + (
        headings == [str(k) for k in range(len(headings))] and any("." in line for _, line in sample)
    )


def _is_comment(line: str) -> bool:
    return line.lstrip(_BLANK)[0] in _COMMENT and not _SPREADSHEET_ERROR.match(line)


def _is_count(line: str) -> bool:
    return line.strip().isdecimal()
