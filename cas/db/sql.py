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

# SQLite takes 32,766 parameters in a statement.
_PARAMETERS = 8_000


def query(sql: str, *params: Any) -> list[Any]:
    """Run one statement on the current database, and return its rows if it has any."""
    with connections["default"].cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []


def query_in(sql: str, values: Sequence[Any], *params: Any) -> list[Any]:
    """Run `sql`, whose `{}` stands for `values` in an `IN ({})` that comes after all other parameters."""
    found = []
    for start in range(0, len(values), _PARAMETERS):
        part = values[start : start + _PARAMETERS]
        found += query(sql.format(",".join(["%s"] * len(part))), *params, *part)
    return found


def insert_rows(sql: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Run `sql`, whose `VALUES {}` stands for `rows`, in their order."""
    if not rows:
        return []
    marks, step = f"({','.join(['%s'] * len(rows[0]))})", _PARAMETERS // len(rows[0])
    found = []
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        found += query(sql.format(",".join([marks] * len(part))), *chain.from_iterable(part))
    return found


def timestamp(moment: datetime | None) -> Any:
    return connections["default"].ops.adapt_datetimefield_value(moment)


def insert(row: Model) -> None:
    """`row.save()` for a new row whose id nobody needs, at a fifth of the cost."""
    database = connections["default"]
    statement, fields = _insertion(type(row))
    values = (
        getattr(row, name) if field is None else field.get_db_prep_save(getattr(row, name), database)
        for name, field in fields.items()
    )
    query(statement, *values)


@cache
def _insertion(model: type[Model]) -> tuple[str, dict[str, "Field[Any, Any] | None"]]:
    """The statement, and each attribute with its field if that has to convert the value."""
    fields = [field for field in model._meta.concrete_fields if not field.primary_key]
    columns, marks = ",".join(f'"{field.column}"' for field in fields), ",".join(["%s"] * len(fields))
    converting = {field.attname: None if isinstance(field, IntegerField | TextField) else field for field in fields}
    return f"INSERT INTO {model._meta.db_table} ({columns}) VALUES ({marks})", converting
