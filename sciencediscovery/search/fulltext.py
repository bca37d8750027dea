"""All that differs between the databases: FTS5 on SQLite, and a GIN index of tsvectors on PostgreSQL.

Either holds which words a text has, and not where. The caller checks each candidate against the text itself.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db import connection

from cas.db import sql

# A tsvector holds less than 1 MiB, and a word has at most 160 bytes.
_ROW_BYTES, _MOST_ROWS = 400_000, 2**16
LAST_TEXT = 2**46
# Our own marks start with a character that no word has.
_SPLIT = "§split"


class _Dialect(NamedTuple):
    schema: tuple[str, ...]
    candidates: str
    word: str
    start: str
    both: str
    either: str


_FORGET_TEXT = """
DELETE FROM search_words WHERE text_id = old.text_id; DELETE FROM search_text WHERE id = old.text_id;
"""
_IS_LAST = "NOT EXISTS (SELECT 1 FROM search_occurrence WHERE text_id = old.text_id)"

_DIALECTS = {
    "sqlite": _Dialect(
        schema=(
            """CREATE VIRTUAL TABLE search_index USING fts5(
            words, content=search_words, content_rowid=id, tokenize=ascii, detail=none, columnsize=0)""",
            """CREATE TRIGGER search_index_add AFTER INSERT ON search_words BEGIN
            INSERT INTO search_index (rowid, words) VALUES (new.id, new.words); END""",
            """CREATE TRIGGER search_index_drop AFTER DELETE ON search_words BEGIN
            INSERT INTO search_index (search_index, rowid, words) VALUES ('delete', old.id, old.words); END""",
            f"CREATE TRIGGER search_forget AFTER DELETE ON search_occurrence WHEN {_IS_LAST} BEGIN {_FORGET_TEXT} END",
        ),
        candidates="""SELECT rowid FROM search_index WHERE search_index MATCH %s AND rowid < %s
        ORDER BY rowid DESC LIMIT %s""",
        word='"{}"',
        start='"{}"*',
        both=" AND ",
        either=" OR ",
    ),
    "postgresql": _Dialect(
        schema=(
            "CREATE INDEX search_index ON search_words USING gin (array_to_tsvector(string_to_array(words, ' ')))",
            f"""CREATE FUNCTION search_forget() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF {_IS_LAST} THEN {_FORGET_TEXT} END IF; RETURN NULL; END $$""",
            """CREATE TRIGGER search_forget AFTER DELETE ON search_occurrence
            FOR EACH ROW EXECUTE FUNCTION search_forget()""",
        ),
        # Materialized, or the LIMIT tempts the planner to walk the table in order and leave the index aside.
        candidates="""WITH found AS MATERIALIZED (SELECT id FROM search_words
        WHERE array_to_tsvector(string_to_array(words, ' ')) @@ %s::tsquery)
        SELECT id FROM found WHERE id < %s ORDER BY id DESC LIMIT %s""",
        word="'{}'",
        start="'{}':*",
        both=" & ",
        either=" | ",
    ),
}


def create(_apps: Any, editor: Any) -> None:
    """For the migration."""
    for statement in _DIALECTS[editor.connection.vendor].schema:
        editor.execute(statement, None)


def row_id(text_id: int, number: int) -> int:
    """The id of a text's row of `Words`. The index then gives texts in order, with no look-up."""
    return text_id * _MOST_ROWS + number


def rows_of(project_id: int, kind: str, words: list[str]) -> Iterator[str]:
    """The `Words` of one text."""
    marks = f"§p{project_id} §{kind}"
    if len((joined := " ".join([marks, *words])).encode()) <= _ROW_BYTES:
        yield joined
        return
    row: list[str] = []
    size = 0
    for count, word in enumerate(words, 1):
        row.append(word)
        if (size := size + len(word.encode()) + 1) > _ROW_BYTES or count == len(words):
            yield " ".join([marks, _SPLIT, *row])
            row, size = [], 0


def candidates(
    project_ids: list[int], kinds: list[str], words: list[str], starts: list[str], *, up_to: int, limit: int
) -> list[int]:
    """The ids of texts that may match, from `up_to` down. There may be more even if these are fewer than `limit`.

    `words` and `starts` come from `words.needed_words`, and so hold no character that is query syntax.
    """
    dialect = _DIALECTS[connection.vendor]

    def any_of(marks: list[str]) -> str:
        return f"({dialect.either.join(map(dialect.word.format, marks))})"

    conditions = [any_of([f"§p{pk}" for pk in project_ids]), any_of([f"§{kind}" for kind in kinds])]
    if wanted := [*map(dialect.word.format, words), *map(dialect.start.format, starts)]:
        # The words of a long text are spread over its rows, so one of them must do.
        spread = dialect.both.join([dialect.word.format(_SPLIT), max(wanted, key=len)])
        conditions.append(f"(({dialect.both.join(wanted)}){dialect.either}({spread}))")
    rows = sql.query(dialect.candidates, dialect.both.join(conditions), row_id(up_to + 1, 0), limit)
    return list(dict.fromkeys(pk // _MOST_ROWS for (pk,) in rows))


def compact() -> None:
    """Drop what deleted texts have left in the index. PostgreSQL's vacuum does that by itself."""
    if connection.vendor == "sqlite":
        sql.query("INSERT INTO search_index (search_index) VALUES ('optimize')")
