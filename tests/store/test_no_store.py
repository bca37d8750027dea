"""Only what brings something new creates a store."""

import os

import click
import pytest
from click.testing import CliRunner

import sciencediscovery as sd
from sciencediscovery.cli import main
from tests.support.harness import Cli
from tests.support.helpers import refused, write_files

CREATING = {"serve", "put", "snapshot", "exec", "import", "artifact declare", "audit record", "bundle import"}
CREATING |= {"project create", "token create", "user create"}
NEEDING_NO_STORE = {"bundle verify"}
NEEDING_VARIABLES = {"move"}
OPTIONS = {"delete": ["--yes"], "user grant": ["--role", "reader"]}


def verbs(group=main, prefix=""):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from verbs(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def some_value(argument):
    if isinstance(argument.type, click.Choice):
        return argument.type.choices[0]
    return "new" if argument.name in ("directory", "destination") else "1234"


@pytest.mark.parametrize("exists", [True, False])
def test_no_other_verb_creates_a_store_or_leaves_a_file(tmp_path, work, exists, monkeypatch):
    monkeypatch.chdir(write_files(work, {"1234": "a file, a run, a digest or a job"}))
    folder = tmp_path / "mount"
    if exists:
        folder.mkdir()
    for name, command in verbs():
        if name not in CREATING | NEEDING_NO_STORE | NEEDING_VARIABLES:
            required = [param for param in command.params if isinstance(param, click.Argument) and param.required]
            words = [*name.split(), *(some_value(argument) for argument in required), *OPTIONS.get(name, [])]
            done = CliRunner().invoke(main, ["--data-dir", str(folder), *words])
            assert (done.exit_code, "STORE_NOT_FOUND" in done.output) == (1, True), (name, done.output)
            assert os.listdir(folder) == [] if exists else not folder.exists(), name
            assert os.listdir(work) == ["1234"], name


def test_the_sdk_creates_a_store_on_first_use_unless_that_is_to_verify_or_maintain_it(tmp_path):
    project = sd.connect(tmp_path / "new")
    for call in (
        project.verify,
        project.gc,
        project.corruption_reports,
        sd.connect(tmp_path / "new", create=False).runs,
    ):
        with refused("STORE_NOT_FOUND"):
            call()
    assert not (tmp_path / "new").exists()
    assert project.runs() == []
    assert project.verify().checked == 0


def test_an_empty_database_and_bucket_are_not_verified_or_given_tables(services, tmp_path):
    store = services.new_store(tmp_path / "scratch")
    assert "STORE_NOT_FOUND" in Cli(data_dir=store.scratch)("verify", status=1).stderr
    assert store.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
    assert not store.scratch.exists()
