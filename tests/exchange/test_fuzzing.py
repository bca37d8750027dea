"""Each importer takes valid input whole, however it is packed, and stores nothing of input that it refuses."""

import gzip
import io
import itertools
import json
import shutil
import tarfile
import zipfile
from contextlib import suppress

import pytest
from hypothesis import strategies as st

import sciencediscovery as sd
from cas.references import digest_of
from sciencediscovery.exchange.bundles import archives
from sciencediscovery.exchange.oci import layers
from tests.support.browsing import PIXEL
from tests.support.exports import add_blob, edit_contents, everything, read_blob, repack
from tests.support.fuzzing import fuzz, one_change, spliced
from tests.support.helpers import chat_turn, stored_files
from tests.support.mutations import ABSENT, PAYLOADS, RUN, Original
from versioning.records import canonical

TABLES = [
    *(f"cas.{name}" for name in ("Object", "Holding", "Pin")),
    *(f"versioning.{name}" for name in ("LiveRef", "RefEntry", "Run", "Turn", "Evaluation")),
    *(f"artifacts.{name}" for name in ("Artifact", "Version", "AuditRecord")),
]
IMAGE = f"data:image/png;base64,{PIXEL}"


class Exports:
    """A store with a run, its subagent, a score and two artifacts, and the files that were exported from it."""

    def __init__(self, folder, empty_store):
        self.folder = folder
        self.project = project = sd.connect(shutil.copytree(empty_store, folder / "store"))
        Original(project, folder / "work")
        with project.start_run("aide", run_id="aide", parent=RUN) as subagent:
            chat_turn(subagent, [])
        project.evaluate(RUN, "accuracy", 0.5, turn=1)
        project.artifacts.declare("a.csv", content="1,2", run=RUN)
        project.artifacts.declare("r.md", content="one", inputs=["a.csv"])
        project.export_bundle("r.md", folder / "bundle.zip", with_inputs=True)
        for name, form in (("oci", "oci"), ("oci.tar", "oci"), ("atif.json", "atif")):
            project.export_run(RUN, folder / name, format=form)


class Target:
    """The project that imports. It is emptied after each import, so that any object stored by the next is new."""

    def __init__(self, project, folder):
        self.project = project
        self._folder = folder
        self._numbers = itertools.count()

    def new_path(self, suffix=""):
        return self._folder / f"case{next(self._numbers)}{suffix}"

    def file(self, content, suffix):
        path = self.new_path(suffix)
        path.write_bytes(content)
        return path

    def must_accept(self, importer, path, check):
        try:
            check(importer(path))
        finally:
            self._empty()

    def may_refuse(self, importer, path, check):
        """If the import is accepted, `check` gets its result. If it is refused, the store must still be empty."""
        try:
            try:
                result = importer(path)
            except sd.Error as error:
                assert self._stored() == {}, error  # noqa: PT017
            else:
                check(result)
        finally:
            self._empty()

    def _stored(self):
        """How many object files there are, and how many rows in each table. Counts of zero are left out."""
        from django.apps import apps

        with self.project.backend.store.connected():
            counts = {table: apps.get_model(table).objects.count() for table in TABLES}
        counts["object files"] = len(stored_files(self.project.data_dir))
        return {name: count for name, count in counts.items() if count}

    def _empty(self):
        if not self._stored():
            return
        for artifact in self.project.artifacts.list():
            self.project.delete_artifact(artifact.artifact_id)
        while runs := self.project.runs():
            self.project.delete_run(runs[0].id)
        self.project.gc(ignore_leases=True)
        assert self._stored() == {}

    def check_runs_are_readable(self, imported):
        assert imported.runs
        for run in imported.runs + imported.subagents:
            self.project.validate_closure(run)
            with suppress(sd.Error):  # A changed value may look like a secret, or be too deep for ATIF.
                self.project.export_run(run, self.new_path(".json"), format="atif")


@pytest.fixture(scope="module")
def exports(tmp_path_factory, empty_store):
    return Exports(tmp_path_factory.mktemp("exports"), empty_store)


@pytest.fixture
def target(local, tmp_path):
    return Target(local, tmp_path)


def respelled(value, encodings=("utf-8", "utf-8-sig")):
    """The same JSON value, as different programs would save it."""

    def spell(indent, sort_keys, ensure_ascii, newline, encoding):
        text = json.dumps(value, indent=indent, sort_keys=sort_keys, ensure_ascii=ensure_ascii) + "\n"
        return text.replace("\n", newline).encode(encoding)

    indents, newlines = st.sampled_from([None, 0, 2, "\t"]), st.sampled_from(["\n", "\r\n"])
    return st.builds(spell, indents, st.booleans(), st.booleans(), newlines, st.sampled_from(encodings))


def zipped(members, compression=zipfile.ZIP_STORED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(members, form=tarfile.GNU_FORMAT):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=form) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def bundle_members(exports):
    with zipfile.ZipFile(exports.folder / "bundle.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def versions_in(project):
    return {
        (version.version_id, version.name, version.version): project.artifacts.read(version)
        for version in project.artifacts.log()
    }


def test_a_bundle_arrives_whole_however_it_is_zipped(exports, target, scale):
    members = bundle_members(exports)

    @st.composite
    def bundles(draw):
        extras = draw(st.sampled_from([{}, {"files/": b""}, {"README.txt": b"Not in the manifest."}]))
        manifest = draw(respelled(json.loads(members["manifest.json"])))
        shuffled = draw(st.permutations(list((members | extras | {"manifest.json": manifest}).items())))
        return zipped(dict(shuffled), draw(st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])))

    def check_whole(imported):
        assert imported.added == 2
        assert versions_in(target.project) == versions_in(exports.project)
        source = exports.project.artifacts.get("a.csv").version_id
        assert source in {node.id for node in target.project.artifacts.lineage("r.md").nodes}

    def check(content):
        target.must_accept(target.project.import_bundle, target.file(content, ".zip"), check_whole)

    check((exports.folder / "bundle.zip").read_bytes())
    fuzz(bundles(), check, scale(10, 200))


def test_a_spoilt_bundle_is_read_or_stores_nothing(exports, target, scale):
    members = bundle_members(exports)
    body = json.loads(members["manifest.json"])
    del body["manifest_digest"]

    def with_manifest(manifest):
        """The manifest gets a correct digest where it can have one, so that the later checks are reached."""
        if isinstance(manifest, dict):
            with suppress(sd.Error):
                manifest = manifest | {"manifest_digest": digest_of(canonical.canonicalize(manifest))}
        return zipped(members | {"manifest.json": json.dumps(manifest)})

    def check(content):
        path = target.file(content, ".zip")

        def check_readable(imported):
            assert imported.added == archives.verify(path).verified_artifacts == len(versions_in(target.project))
            for artifact in target.project.artifacts.list():
                target.project.artifacts.lineage(artifact.artifact_id)

        target.may_refuse(target.project.import_bundle, path, check_readable)

    fuzz(one_change(body).map(with_manifest), check, scale(50, 1_000))
    fuzz(spliced((exports.folder / "bundle.zip").read_bytes()), check, scale(50, 1_000))


def check_run_is_whole(exports, target, imported):
    assert (imported.runs, imported.subagents) == ([RUN], ["aide"])
    for run in (RUN, "aide"):
        assert everything(target.project, run) == everything(exports.project, run)
        assert target.project.validate_closure(run) == exports.project.validate_closure(run)
    assert target.project.artifacts.read("a.csv") == b"1,2"


def test_an_oci_layout_arrives_whole_however_it_is_packed(exports, target, scale):
    original = exports.folder / "oci"
    index = json.loads((original / "index.json").read_bytes())
    manifest = json.loads(read_blob(original, index["manifests"][0]))
    with tarfile.open(fileobj=io.BytesIO(read_blob(original, manifest["layers"][0]))) as layer:
        objects = [(member.name, layer.extractfile(member).read()) for member in layer]

    @st.composite
    def layouts(draw):
        """The objects in any order and in two layers, under new annotations, in a folder or an archive."""
        folder = shutil.copytree(original, target.new_path())
        shuffled, cut = draw(st.permutations(objects)), draw(st.integers(0, len(objects)))
        new_layers = [
            add_blob(folder, tarred(shuffled[:cut]), layers.PLAIN_LAYER),
            add_blob(folder, gzip.compress(tarred(shuffled[cut:])), layers.LAYER),
        ]
        annotations = draw(st.dictionaries(st.text(), st.text(), max_size=2))
        new_manifest = draw(respelled(manifest | {"layers": new_layers, "annotations": annotations}))
        descriptor = add_blob(folder, new_manifest, manifest["mediaType"])
        (folder / "index.json").write_bytes(draw(respelled(index | {"manifests": [descriptor]})))
        form = draw(st.sampled_from([None, tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
        if form is None:
            return folder
        files = [(str(path.relative_to(folder)), path.read_bytes()) for path in folder.rglob("*") if path.is_file()]
        return target.file(tarred(files, form), ".tar")

    def check(path):
        target.must_accept(
            target.project.import_path, path, lambda imported: check_run_is_whole(exports, target, imported)
        )

    check(original)
    check(exports.folder / "oci.tar")
    fuzz(layouts(), check, scale(6, 120))


def test_a_spoilt_oci_layout_is_read_or_stores_nothing(exports, target, scale):
    def copy():
        return shutil.copytree(exports.folder / "oci", target.new_path())

    def check_whole(path):
        """Digests cover all that the runs are made of, so these changes must be either harmless or refused."""
        target.may_refuse(
            target.project.import_path, path, lambda imported: check_run_is_whole(exports, target, imported)
        )

    def with_index(index):
        folder = copy()
        (folder / "index.json").write_text(json.dumps(index))
        check_whole(folder)

    def with_config(fields):
        folder = copy()
        repack(folder, lambda _files, config: config.update(fields))
        check_whole(folder)

    def with_runs(new_runs):
        def replace(runs):
            runs[:] = new_runs if isinstance(new_runs, list) else [new_runs]

        folder = copy()
        edit_contents(folder, replace)
        target.may_refuse(target.project.import_path, folder, target.check_runs_are_readable)

    runs = []
    edit_contents(copy(), runs.extend)
    lists = ("steps", "attempts", "failures", "evaluations", "catalog")
    roots = [run["start"] for run in runs] + [ref for run in runs for name in lists for ref in run[name]]
    # Values of the right type get past the parser, to the checks of how the records fit together.
    misplaced = [ABSENT, "aide", *runs, *roots, *([root] for root in roots)]
    fields = st.sampled_from(["schemaVersion", "contents", "objects", "bytes"])

    fuzz(one_change(json.loads((exports.folder / "oci/index.json").read_bytes())), with_index, scale(10, 200))
    fuzz(st.dictionaries(fields, st.sampled_from(PAYLOADS), min_size=1, max_size=1), with_config, scale(5, 100))
    fuzz(one_change(runs), with_runs, scale(10, 200))
    fuzz(one_change(runs, misplaced), with_runs, scale(30, 600))
    tars = spliced((exports.folder / "oci.tar").read_bytes())
    fuzz(tars, lambda content: check_whole(target.file(content, ".tar")), scale(10, 200))


def transcripts(said, result):
    """In each dialect, one turn in which the model says `said` and calls the tool `t`, which returns `result`."""
    call = {"id": "c", "type": "function", "function": {"name": "t", "arguments": "{}"}}
    chat = {
        "model": "m",
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}], "timestamp": 1},
            {"role": "assistant", "content": said, "tool_calls": [call], "usage": {"prompt_tokens": 1}},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ],
        "reward": 1,
    }
    blocks = [{"type": "text", "text": said}, {"type": "tool_use", "id": "c", "name": "t", "input": {}}]
    anthropic = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
    ]
    output = [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]},
        {"type": "function_call", "call_id": "c", "name": "t", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": result},
    ]
    responses = {
        "responses_create_params": {"input": [{"role": "user", "content": "q"}], "tools": [{"name": "t"}]},
        "response": {"output": output},
    }
    step = {
        "step_id": 1,
        "source": "agent",
        "message": said,
        "tool_calls": [{"tool_call_id": "c", "function_name": "t", "arguments": {}}],
        "observation": {"results": [{"source_call_id": "c", "content": result}]},
    }
    atif = {"schema_version": "ATIF-v1.8", "agent": {"name": "a", "version": "1"}, "steps": [step]}
    return [chat, anthropic, responses, atif]


def test_a_transcript_arrives_whole_whatever_it_says_and_however_it_is_saved(exports, target, scale):
    project = target.project

    @st.composite
    def files(draw):
        said, result = draw(st.text(min_size=1)), draw(st.text())
        document = draw(st.sampled_from(transcripts(said, result)))
        return draw(respelled(document, ["utf-8", "utf-8-sig", "utf-16"])), said, result

    def check(case):
        content, said, result = case

        def check_whole(imported):
            [run] = imported.runs
            assert (project.get_run(run).turns, project.get_run(run).status, imported.notes) == (1, "completed", [])
            turn = project.read_turn(run, 0)
            assert json.dumps(said) in json.dumps(turn.model_result)
            assert [(one.call["name"], one.content) for one in turn.tool_results] == [("t", result)]
            assert project.read(digest_of(content)) == content

        target.must_accept(project.import_path, target.file(content, ".json"), check_whole)

    def check_own_export(imported):
        [run], [_subagent] = imported.runs, imported.subagents
        expected = [(turn.said, turn.tools) for turn in exports.project.log(RUN)]
        assert [(turn.said, turn.tools) for turn in project.log(run)] == expected

    target.must_accept(project.import_path, exports.folder / "atif.json", check_own_export)
    for document in transcripts("said", "result"):
        check((json.dumps(document).encode(), "said", "result"))
    fuzz(files(), check, scale(12, 240))


def test_a_spoilt_transcript_is_read_or_stores_nothing(exports, target, scale):
    samples = [*transcripts("said", "result"), json.loads((exports.folder / "atif.json").read_bytes())]

    def check(content):
        target.may_refuse(target.project.import_path, target.file(content, ".json"), target.check_runs_are_readable)

    changes = st.one_of(*map(one_change, samples)).map(lambda value: json.dumps(value).encode())
    fuzz(changes, check, scale(30, 600))
    fuzz(spliced(json.dumps(samples[0]).encode()), check, scale(10, 200))
