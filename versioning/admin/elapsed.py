"""Durations that the database can sort and sum."""

from typing import Any

from django.db.models import FloatField, Func


class Seconds(Func):
    """`Seconds(end, start)`. Django's own subtraction calls back into Python for every row of SQLite."""

    template = "EXTRACT(EPOCH FROM (%(expressions)s))::float"
    arg_joiner = " - "
    output_field = FloatField()

    def as_sqlite(self, compiler: Any, connection: Any, **_extra: Any) -> Any:
        template = "(julianday(%(expressions)s)) * 86400"
        return self.as_sql(compiler, connection, template=template, arg_joiner=") - julianday(")
