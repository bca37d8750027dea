"""Damaging a data directory's database, and seeing that a folder is left as it was."""

import os
import sqlite3
from contextlib import closing

PAGE = 4096


def database_of(data_dir):
    return data_dir / "versioning/refs.sqlite"


def query(data_dir, statement):
    with closing(sqlite3.connect(database_of(data_dir), isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def zero_page(data_dir, number):
    """No process may have the database open."""
    with database_of(data_dir).open("r+b") as file:
        file.seek((number - 1) * PAGE)
        file.write(bytes(PAGE))


def zero_root_of(data_dir, name):
    [(number,)] = query(data_dir, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")
    zero_page(data_dir, number)


def contents(folder):
    return {os.path.relpath(path, folder): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
