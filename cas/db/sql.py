"""Plain SQL for the paths where the ORM's cost for each row or query would dominate.

Statements must run unchanged on SQLite and PostgreSQL.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from itertools import chain
from typing import Any

from django.db import connections
from django.db.models import Field, IntegerField, Model, TextField

from cas.batching import batches

# Longer lists are split over several statements. SQLite takes at most 32,766 parameters in one.
_MOST_PARAMETERS = 8_000


def query(sql: str, *params: Any) -> list[Any]:
    """Run one statement on the current database, and return its rows if it has any."""
    with connections["default"].cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []


def query_in(sql: str, values: Sequence[Any], *params: Any) -> list[Any]:
    """Run `sql`, whose `{}` stands for `values` in an `IN ({})` that comes after all other parameters."""
    found = []
    for part in batches(values, _MOST_PARAMETERS):
        found += query(sql.format(_placeholders(len(part))), *params, *part)
    return found


def insert_rows(sql: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Run `sql`, whose `VALUES {}` stands for `rows`, in their order."""
    if not rows:
        return []
    width = len(rows[0])
    one_row, step = f"({_placeholders(width)})", _MOST_PARAMETERS // width
    found = []
    for part in batches(rows, step):
        found += query(sql.format(",".join([one_row] * len(part))), *chain.from_iterable(part))
    return found


def timestamp(moment: datetime | None) -> Any:
    """`moment` as a parameter, in the form that Django stores."""
    return connections["default"].ops.adapt_datetimefield_value(moment)


def insert(row: Model) -> None:
    """`row.save()` for a new row whose id nobody needs, at a fifth of the cost."""
    database = connections["default"]
    statement, fields = _insert_statement(type(row))
    values = []
    for field in fields:
        value = getattr(row, field.attname)
        if not isinstance(field, (IntegerField, TextField)):  # These two need no converting.
            value = field.get_db_prep_save(value, database)
        values.append(value)
    query(statement, *values)


@cache
def _insert_statement(model: type[Model]) -> tuple[str, list["Field[Any, Any]"]]:
    """The statement, and the field of each of its parameters."""
    fields = [field for field in model._meta.concrete_fields if not field.primary_key]
    columns = ",".join(f'"{field.column}"' for field in fields)
    return f"INSERT INTO {model._meta.db_table} ({columns}) VALUES ({_placeholders(len(fields))})", fields


def _placeholders(count: int) -> str:
    return ",".join(["%s"] * count)
