"""Migrations match the models, and do the same thing whatever later happens to the code."""

import ast
import subprocess
import sys
from importlib import import_module

from django.db.models import Field

from tests.support.harness import ROOT, environment

PACKAGES = ("artifacts", "cas", "sciencediscovery", "versioning")


def our_names_in(source):
    """The dotted name of everything that `source` takes from our packages."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names = {
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    names |= {
        ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in modules
    }
    return {name for name in names if name.partition(".")[0] in PACKAGES}


def is_field_class(name):
    module, _, attribute = name.rpartition(".")
    found = getattr(import_module(module), attribute, None)
    return isinstance(found, type) and issubclass(found, Field)


def test_a_migration_takes_only_field_classes_from_live_code():
    files = [path for package in PACKAGES for path in (ROOT / package).glob("**/migrations/*.py")]
    taken = {name for path in files for name in our_names_in(path.read_text())}
    assert "cas.db.fields.RefField" in taken
    assert [name for name in taken if not is_field_class(name)] == []


def test_no_model_has_changed_without_a_migration(data_dir):
    command = [sys.executable, ROOT / "manage.py", "makemigrations", "--check", "--dry-run"]
    done = subprocess.run(command, env=environment(data_dir=data_dir), capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, "No changes detected"), done.stderr
