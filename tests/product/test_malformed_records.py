"""Whatever a client commits, every page and verb answers, or refuses with one of our errors."""

import itertools
import shutil
from contextlib import suppress

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import sciencediscovery as sd
from sciencediscovery.cli import main
from tests.support.browsing import logged_in
from tests.support.helpers import chat_turn
from tests.support.mutations import RUN, Original


class Bench:
    """One store, with a new project for each changed run."""

    def __init__(self, folder, empty_store):
        self.folder, self.numbers = folder, itertools.count()
        self.data_dir = shutil.copytree(empty_store, folder / "store")
        self.local = sd.connect(self.data_dir)
        self.original = Original(self.local, folder / "work")
        self.client = self.local.backend.store.run(logged_in)

    def readers(self, place, new):
        """Commit the change. Yields each way of reading it, to be called."""
        from sciencediscovery.access import accounts

        name = f"p{next(self.numbers)}"
        self.local.backend.store.run(lambda: accounts.create_project(name))
        project, out = sd.connect(self.data_dir, project=name), self.folder / name
        digest = self.original.commit(project, place, new)[0].digest

        def get(url):
            with project.backend.store.connected():
                response = self.client.get(url)
                assert response.status_code < 500, response.getvalue()

        def verb(*arguments):
            options = ["--data-dir", str(self.data_dir), "--project", name]
            CliRunner().invoke(main, [*map(str, arguments), *options], catch_exceptions=False)

        def go_on(run):
            with run:
                chat_turn(run, [], result="r")
                run.project.artifacts.declare("a.txt", content="a")

        turns = [f"runs/{RUN}/turns/{turn}" for turn in (0, 1)]
        pages = [f"runs/{RUN}/", f"{turns[0]}/?attempt=0", f"{turns[0]}/?events", f"{turns[1]}/", f"{turns[1]}/input/"]
        pages += [f"files/{RUN}/", f"files/{digest}/", f"history/{RUN}/data.csv", f"compare/?a={RUN}@0&b={RUN}@1"]
        pages += [f"objects/agent-state/{digest}/{tail}" for tail in ("", "closure/")] + ["runs/", "search/?q=ok"]
        routes = [f"{turns[0]}/attempts", f"{turns[1]}?transcript=true", f"runs/{RUN}/atif", f"runs/{RUN}/contents"]
        routes += [f"diff?a={RUN}@0&b={RUN}@1", f"diff?a={digest}&b={RUN}", f"records/{digest}"]
        yield from (lambda page=page: get(f"/admin/p/{name}/{page}") for page in pages)
        yield from (lambda route=route: get(f"/api/v1/projects/{name}/{route}") for route in routes)
        verbs = [("log", RUN), ("show", f"{RUN}@0"), ("show", RUN), ("show", digest), ("diff", f"{RUN}@0", RUN)]
        verbs += [("restore", RUN, out / "restored"), ("export", RUN, out / "oci", "--format", "oci")]
        yield from (lambda arguments=arguments: verb(*arguments) for arguments in verbs)
        yield lambda: go_on(project.fork(RUN, 0, workspace=out / "fork"))
        yield lambda: go_on(project.resume(RUN, workspace=out / "resumed"))
        yield lambda: project.delete_run(RUN)

    def check(self, place, new):
        for read in self.readers(place, new):
            with suppress(sd.Error):
                read()


@pytest.fixture(scope="module")
def bench(tmp_path_factory, empty_store):
    return Bench(tmp_path_factory.mktemp("malformed"), empty_store)


def test_any_one_wrong_value_in_a_run_breaks_no_reader(bench, scale):
    places, values = bench.original.places, bench.original.values

    @settings(max_examples=scale(8, 400))
    @given(st.integers(0, len(places) - 1), st.integers(0, len(values) - 1))
    def check(place, value):
        bench.check(places[place], values[value])

    check()
    assert bench.local.verify().damaged == []


FINDINGS = [
    (("AgentStateSnapshot", "runtime"), '{"state": 1, "toolState": {"visible": 1, "revealed": [[]]}}'),
    (("ToolAction", "call"), "1"),
    (("PayloadList", "items", 0, "length"), "[]"),
    (("PayloadMap", "entries", 0), "null"),
    (("PayloadMap", "entries", 0, 0), "["),
    (("ModelContextSnapshot", "input"), "[" * 900 + "]" * 900),
    (("ToolObservation", "content"), "[" * 900 + "]" * 900),
]


@pytest.mark.parametrize(("place", "new"), FINDINGS, ids=lambda value: str(value)[:40])
def test_what_once_broke_a_reader(bench, place, new):
    bench.check(bench.original.place(*place), new)
