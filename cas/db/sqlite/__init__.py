"""The SQLite database backend, with every write under one file lock."""
