"""Columns behave as they do on SQLite, so that one set of queries and checks serves both."""

import json
import re
import select
from typing import Any

from django.db.backends.postgresql import base, operations, schema

from cas.errors import Invalid

_OLDEST = 14  # That Django supports.

# With the keepalives, PostgreSQL notices when one of our machines has died, and frees its locks.
# The last statement makes sure that a commit is on disk before we acknowledge it.
_SESSION_SETTINGS = """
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
        """Make text sort by its bytes, whatever the database's locale is. Prefix searches and paging need that."""
        definition, params = super().column_sql(model, field, include_default)
        if definition:  # A many-to-many field has no column.
            definition = re.sub(r"^text\b", 'text COLLATE "C"', definition)
        return definition, params

    def _create_like_index_sql(self, model: Any, field: Any) -> None:
        """Skip the second index that Django adds for LIKE: in byte order, the ordinary one serves it.

        Django has no setting or public hook for this.
        """


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = _Operations
    SchemaEditorClass = _SchemaEditor
    data_types = base.DatabaseWrapper.data_types | {
        "CharField": "text",
        "JSONField": "text",  # jsonb refuses \u0000, sorts keys and rewrites numbers.
        "PositiveIntegerField": "bigint",
    }

    def init_connection_state(self) -> None:
        # Django checks this too, but only for a process's first connection, and with an error that has no code.
        found = self.connection.info.server_version // 10_000
        if found < _OLDEST:
            self.close()
            raise Invalid("POSTGRES_TOO_OLD", f"The database is PostgreSQL {found}. Upgrade it to {_OLDEST} or later.")
        super().init_connection_state()
        encoding = self.connection.info.parameter_status("server_encoding")
        if encoding != "UTF8":
            self.close()
            raise Invalid("INVALID_SETTING", f"The database's encoding is {encoding}. Create it with ENCODING 'UTF8'.")
        with self.wrap_database_errors:
            self.connection.execute(_SESSION_SETTINGS)

    def close_if_health_check_failed(self) -> None:
        """Drop a connection that PostgreSQL has closed, so that Django opens another. Called before each statement."""
        if self.connection is not None and self.autocommit and not self.in_atomic_block and self._has_hung_up():
            self.close()

    def _has_hung_up(self) -> bool:
        """Needs no round trip: between transactions, PostgreSQL sends us something only when it disconnects."""
        if self.connection.closed:
            return True
        poller = select.poll()
        poller.register(self.connection.fileno(), select.POLLIN)
        return bool(poller.poll(0))
