"""Django's PostgreSQL back end, made to keep and compare values as SQLite does, and to reconnect after a restart."""
