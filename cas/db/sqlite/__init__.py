"""The SQLite database back end, with every write under one file lock."""
