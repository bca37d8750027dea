"""Querying the full-text index: FTS5 on SQLite, and a GIN index of tsvectors on PostgreSQL.

The first migration creates both. They record which words a text has, but not where, so a query gives only candidates.
The caller checks each against the text itself. The ORM can express neither query, so this module uses SQL.

Besides its words, each text is indexed under tags, which start with `§` because no word has that character.
A query uses them to choose projects and kinds of text.
"""

from collections.abc import Iterator
from typing import NamedTuple

from django.db import connection

from cas.db import sql

LAST_TEXT = 2**46  # Higher than the id of any text.
# A tsvector holds less than 1 MiB, so the words of a long text are split over several rows. A word has up to 160 bytes.
_ROW_BYTES = 400_000
_MOST_ROWS = 2**16
_SPLIT_TAG = "§split"
_UNLISTED_TAG = "§unlisted"


class _Syntax(NamedTuple):
    """How one database's full-text queries are written."""

    select: str
    word: str
    prefix: str
    both: str
    either: str


_SYNTAXES = {
    "sqlite": _Syntax(
        select="""SELECT rowid FROM search_index WHERE search_index MATCH %s AND rowid < %s
        ORDER BY rowid DESC LIMIT %s""",
        word='"{}"',
        prefix='"{}"*',
        both=" AND ",
        either=" OR ",
    ),
    "postgresql": _Syntax(
        # Without MATERIALIZED, the LIMIT makes the planner walk the table in order and ignore the index.
        select="""WITH found AS MATERIALIZED (SELECT id FROM search_words
        WHERE array_to_tsvector(string_to_array(words, ' ')) @@ %s::tsquery)
        SELECT id FROM found WHERE id < %s ORDER BY id DESC LIMIT %s""",
        word="'{}'",
        prefix="'{}':*",
        both=" & ",
        either=" | ",
    ),
}


def row_id(text_id: int, number: int) -> int:
    """The id for one of a text's `Words` rows. It contains the text's id, so a query needs no join to find or sort."""
    return text_id * _MOST_ROWS + number


def rows_of(project_id: int, kind: str, words: list[str] | None) -> Iterator[str]:
    """The contents of one text's `Words` rows: its tags, and then its words.

    `words` is None if there are too many to add in a short transaction. Such a text is a candidate for every query.
    """
    tags = f"§p{project_id} §{kind}"
    if words is None:
        yield f"{tags} {_UNLISTED_TAG}"
        return
    joined = " ".join([tags, *words])
    if len(joined.encode()) <= _ROW_BYTES:
        yield joined
        return
    row: list[str] = []
    size = 0
    for count, word in enumerate(words, 1):
        row.append(word)
        size += len(word.encode()) + 1
        if size > _ROW_BYTES or count == len(words):
            yield " ".join([tags, _SPLIT_TAG, *row])
            row, size = [], 0


def candidates(
    project_ids: list[int], kinds: list[str], words: list[str], prefixes: list[str], *, up_to: int, limit: int
) -> list[int]:
    """The ids of texts that may match, from `up_to` down.

    `limit` counts rows, and a text may have several. So only an empty result means that there are no more.
    `words` and `prefixes` come from `words.needed_words`, and so hold no character that is query syntax.
    """
    syntax = _SYNTAXES[connection.vendor]

    def any_of(tags: list[str]) -> str:
        return f"({syntax.either.join(map(syntax.word.format, tags))})"

    conditions = [any_of([f"§p{pk}" for pk in project_ids]), any_of([f"§{kind}" for kind in kinds])]
    if wanted := [*map(syntax.word.format, words), *map(syntax.prefix.format, prefixes)]:
        has_all = syntax.both.join(wanted)
        # A long text is split over rows, and the words may be in different ones. Ask those rows for the longest word.
        is_split_and_has_one = syntax.both.join([syntax.word.format(_SPLIT_TAG), max(wanted, key=len)])
        choices = [f"({has_all})", f"({is_split_and_has_one})", syntax.word.format(_UNLISTED_TAG)]
        conditions.append(f"({syntax.either.join(choices)})")
    rows = sql.query(syntax.select, syntax.both.join(conditions), row_id(up_to + 1, 0), limit)
    return list(dict.fromkeys(pk // _MOST_ROWS for (pk,) in rows))


def compact() -> None:
    """Drop what deleted texts have left in the index. PostgreSQL's vacuum does that by itself."""
    if connection.vendor == "sqlite":
        sql.query("INSERT INTO search_index (search_index) VALUES ('optimize')")
