"""The database: our SQLite and PostgreSQL back ends for Django, our column types, and plain SQL for hot paths."""
