"""Columns behave as they do on SQLite, so that one set of queries and checks serves both."""

import json
import re
import select
from typing import Any

from django.db.backends.postgresql import base, operations, schema

from cas.errors import Invalid

# The keepalives free the locks of a server whose machine has gone. Nothing is acknowledged before it is on disk.
_SESSION = """
SET jit = off; SET random_page_cost = 1.1; SET default_transaction_isolation = 'read committed';
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""


class _Operations(operations.DatabaseOperations):
    integer_field_ranges = operations.DatabaseOperations.integer_field_ranges | {"PositiveIntegerField": (0, 2**63 - 1)}

    def adapt_json_value(self, value: Any, encoder: Any) -> str:
        return json.dumps(value, cls=encoder)


class _SchemaEditor(schema.DatabaseSchemaEditor):
    def column_sql(self, model: Any, field: Any, include_default: bool = False) -> Any:  # noqa: FBT002
        """Prefix ranges and cursors rest on byte order, whatever the database's locale is."""
        definition, params = super().column_sql(model, field, include_default)
        return definition and re.sub(r"^text\b", 'text COLLATE "C"', definition), params

    def _create_like_index_sql(self, model: Any, field: Any) -> None:
        """In byte order, the ordinary index serves LIKE too."""


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = _Operations
    SchemaEditorClass = _SchemaEditor
    data_types = base.DatabaseWrapper.data_types | {
        "CharField": "text",
        "JSONField": "text",  # jsonb refuses \u0000, sorts keys and rewrites numbers.
        "PositiveIntegerField": "bigint",
    }

    def init_connection_state(self) -> None:
        super().init_connection_state()
        if (encoding := self.connection.info.parameter_status("server_encoding")) != "UTF8":
            self.close()
            raise Invalid("INVALID_SETTING", f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
        with self.wrap_database_errors:
            self.connection.execute(_SESSION)

    def close_if_health_check_failed(self) -> None:
        """Django calls this before each statement. Between transactions, a server speaks only to say goodbye."""
        if self.connection is not None and self.autocommit and not self.in_atomic_block and self._has_hung_up():
            self.close()

    def _has_hung_up(self) -> bool:
        if self.connection.closed:
            return True
        waiting = select.poll()
        waiting.register(self.connection.fileno(), select.POLLIN)
        return bool(waiting.poll(0))
