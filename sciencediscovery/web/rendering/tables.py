"""Delimited text as rows, however a spreadsheet or a person saved it. No cell is converted."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

_DELIMITERS = "\t;,|"  # A tie goes to the first: where fields end in semicolons, commas are decimal points.
_ONE_COLUMN = re.compile(r"[^,\r\n]+(?:[\r\n]+-?[0-9]+(?:,[0-9]+)?)+")  # A heading over numbers with decimal commas.


class Table(NamedTuple):
    titles: list[str]
    header: list[str]
    rows: list[list[str]]
    has_more: bool


def read_table(text: str, limit: int) -> Table:
    """At most `limit` rows. Empty ones are left out, and lines above the header are `titles`. Raises `csv.Error`."""
    if declared := re.match(r'"?sep=(.)"?[\r\n]', text, re.IGNORECASE):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _agreement(_rows(text, candidate, 50)))
        if _ONE_COLUMN.fullmatch(text[:4096].rstrip("-,\r\n")):
            delimiter = ";"
    rows = _rows(text, delimiter, limit + 2)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = Counter(filled).most_common(1)[0][0] if rows else 0
    start = next((n for n, row in enumerate(rows) if not _is_title(row, filled[n], usual)), 0)
    header, *body = rows[start:] or [[]]
    titles = [delimiter.join(row).strip(delimiter) for row in rows[:start]]
    return Table(titles, header, body[:limit], len(rows) == limit + 2)


def _rows(text: str, delimiter: str, limit: int) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return list(islice((row for row in rows if any(map(str.strip, row))), limit))


def _agreement(rows: list[list[str]]) -> int:
    """How many rows have the same number of cells, if that is more than one."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _is_title(row: list[str], filled: int, usual: int) -> bool:
    return usual > 1 and (row[0].startswith("# ") or (filled == 1 and bool(row[0].strip())))
