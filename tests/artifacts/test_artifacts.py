import json
import os
import subprocess
import sys
import uuid

from tests.support.harness import environment
from tests.support.helpers import flip_byte, object_path, refused, write_files
from versioning import records

UNSAFE = ["../x", "/x", "a\\b", "C:x", "C:/x", "file:///x", "a//b", "a/./b", "a/", " ", " ../x", "a\nb"]


def revise(project, base, text, path="edit.md", **options):
    ids = {"artifact_id": base.artifact_id, "base_version_id": base.version_id}
    return project.artifacts.declare(path, content=text, **ids, **options)


def test_a_revision_keeps_identity_lists_its_base_and_inherits_chips(project, work):
    write_files(work, {"report.MD": b"one\r\n"})
    chips = [{"label": "a", "id": "1"}, {"label": "b", "id": "2"}]
    v1 = project.artifacts.declare("report.MD", workspace=work, references=chips)
    v2 = revise(project, v1, "two", references=[{"label": "a", "id": "3"}])
    assert (v2.artifact_id, v2.name, v2.kind, v2.version) == (v1.artifact_id, "report.MD", "markdown", 2)
    assert v2.inputs == [v1.version_id]
    assert [(chip.label, chip.id) for chip in v2.references] == [("a", "3"), ("b", "2")]
    assert (v1.descriptor.media_type, v1.descriptor.size_bytes) == ("text/markdown", 5)
    assert project.artifacts.read("report.MD@1") == b"one\r\n"
    assert project.validate_closure(v1.record).count == 2
    with refused("ARTIFACT_VERSION_CONFLICT", v2.version_id):
        revise(project, v1, "late")
    with refused("ARTIFACT_KIND_CHANGED"):
        revise(project, v2, "x", "edit.png")
    with refused("INVALID_REVISION"):
        revise(project, v2, "x", name="other.md")
    assert [version.version for version in project.artifacts.log("report.MD")] == [2, 1]


def test_a_batch_keeps_its_successes(project, work):
    write_files(work, {"a.csv": "1", "%2e%2e/b.png": "2"})
    outcomes = project.artifacts.declare_many(["a.csv", "gone", work / "%2e%2e/b.png"], workspace=work)
    assert [one.code for one in outcomes] == [None, "PATH_NOT_FOUND", None]
    assert [one.name for one in project.artifacts.list()] == ["%2e%2e/b.png", "a.csv"]


def test_unsafe_paths_are_refused_everywhere(project, work):
    write_files(work.parent, {"x": "outside", "work/ok.md": "ok"})
    (work / "link").symlink_to(work.parent)
    (work / "alias").symlink_to(work.parent / "x")
    v1 = project.artifacts.declare("ok.md", workspace=work)
    for path in [*UNSAFE, "link/x", "alias"]:
        with refused("INVALID_PATH"):
            project.artifacts.declare(path, workspace=work)
        with refused("INVALID_PATH"):
            project.artifacts.materialize(v1, None, path, workspace=work)
    for path in UNSAFE:
        with refused("INVALID_PATH"):
            project.artifacts.declare("ok.md", workspace=work, name=path)
    assert (work.parent / "x").read_text() == "outside"
    assert len(project.artifacts.log()) == 1


def test_materialize_overwrites_nothing_and_refuses_damage(project, work, store_dir):
    content = uuid.uuid4().bytes * 100_000
    v1 = project.artifacts.declare("big.bin", content=content)
    for _ in range(2):
        assert project.artifacts.materialize(v1.artifact_id, 1, "d/c.bin", workspace=work).size == len(content)
    assert (work / "d/c.bin").read_bytes() == content
    write_files(work, {"mine": "edit"})
    with refused("DESTINATION_EXISTS"):
        project.artifacts.materialize(v1, 1, "mine", workspace=work)
    flip_byte(object_path(store_dir, v1.content))
    with refused("OBJECT_DAMAGED"):
        project.artifacts.materialize(v1, 1, "new", workspace=work)
    assert sorted(os.listdir(work)) == ["d", "mine"]
    assert (work / "mine").read_text() == "edit"


def test_another_projects_versions_are_absent(server, remote, work):
    v1, other = remote.artifacts.declare("a.md", content="a"), server.connect(f"p{uuid.uuid4().hex}")
    with refused("ARTIFACT_NOT_FOUND"):
        other.artifacts.materialize(v1.artifact_id, 1, "a.md", workspace=work)
    with refused("ARTIFACT_NOT_FOUND"):
        other.artifacts.declare("b.md", content="b", inputs=[v1])


RACER = """
import json, sys, sciencediscovery as sd
me, options, project = sys.argv[1], json.loads(sys.argv[2]), sd.connect()
project.artifacts.list()
print(flush=True)
sys.stdin.read()
results = [project.artifacts.declare("log.md", content=me).version]
try:
    results.append(project.artifacts.declare("e.md", content=me, publication_id=me, **options).version_id)
except sd.Error as error:
    results.append([error.code, error.facts["latest_version"]])
print(json.dumps(results))
"""


def test_of_eight_processes_on_one_base_one_wins(project, request):
    v1 = project.artifacts.declare("report.md", content="one")
    where = {"data_dir": project.data_dir}
    if not project.data_dir:
        server = request.getfixturevalue("server")
        where = {"url": server.url, "token": server.token(request.getfixturevalue("project_name"))}
    ids = json.dumps({"artifact_id": v1.artifact_id, "base_version_id": v1.version_id})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment(**where)}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, str(me), ids], **pipes) for me in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    numbers, results = zip(*(json.loads(racer.stdout.read()) for racer in racers), strict=True)
    assert [racer.wait() for racer in racers] == [0] * 8
    assert sorted(numbers) == list(range(1, 9))
    assert results.count(["ARTIFACT_VERSION_CONFLICT", 2]) == 7
    v2 = project.artifacts.get("report.md")
    winner = str(results.index(v2.version_id))
    revise(project, v2, "three")
    assert revise(project, v1, winner, publication_id=winner) == v2
    with refused("ARTIFACT_PUBLICATION_CONFLICT"):
        revise(project, v1, "other bytes", publication_id=winner)


def test_a_report_leads_to_its_turn_code_and_csv(project, work):
    csv = project.artifacts.declare("data.csv", content="x\n1\n", origin="uploaded")
    project.artifacts.declare("unused.csv", content="named in the code")
    script = "open('fig.svg', 'w').write(open('in.csv').read())  # unused.csv"
    write_files(work, {"plot.py": script, "report.md": "see"})
    with project.start_run("a", workspace=work, session="s") as run:
        with run.turn({}) as turn:
            turn.materialize_artifact("data.csv", 1, "in.csv")
        with run.turn({}) as turn:
            done = turn.execute([sys.executable, "plot.py"])
            figure = turn.declare_artifact("fig.svg")
    assert (figure.run, figure.turn, figure.session, figure.execution_id) == (run.id, 1, "s", done.id)
    assert project.read(project.audit.get(done.id).fields.scripts[0].content).decode() == script
    assert project.read_turn(run.id, 1).after.authorities["artifacts"][-1]["versionId"] == figure.version_id
    report = project.artifacts.declare("report.md", workspace=work, inputs=figure)
    graph = project.artifacts.lineage(report)
    assert {node.id for node in graph.nodes} == {
        *(version.version_id for version in (csv, figure, report)),
        done.id,
        f"turn:{run.id}@1",
    }
    assert {node.id for node in project.artifacts.lineage(csv).nodes} == {node.id for node in graph.nodes}
    assert project.artifacts.lineage(csv, limit=1).truncated


def test_plain_http_declares_and_repeats_safely(http):
    body = {"path": "a.md", "content": "hello", "version_id": "v-1"}
    assert http.post("artifacts", json=body).json() == http.post("artifacts", json=body).json()
    batch = [{"path": path, "content": {"base64": "AAE="}} for path in ["b.bin", *UNSAFE]]
    outcomes = http.post("artifacts/batch", json={"artifacts": batch}).json()
    assert [one["code"] for one in outcomes] == [None] + ["INVALID_PATH"] * len(UNSAFE)
    found = http.get("artifact-versions/find", params={"target": "a.md"}).json()
    assert (found["version"], http.get(f"blobs/data/{found['content']['digest']}").text) == (1, "hello")


def test_a_runs_records_install_elsewhere_once_and_deletion_leaves_the_rest(local, orm, work):
    from artifacts import audit, catalog, portable
    from cas.models import Project
    from cas.objects import ProjectObjects
    from versioning.admission import writing
    from versioning.records import closures
    from versioning.runs import queries

    csv = local.artifacts.declare("data.csv", content="1")
    with local.start_run("a", workspace=work, session="s") as run, run.turn({}) as turn:
        turn.execute("echo 1 > f.png")
        figure = turn.declare_artifact("f.png", inputs=[csv])
    refs, other = portable.records_of_run(queries.get_run(orm, run.id)), Project.objects.create(name="other")
    for expected in (3, 0):
        blobs = sorted(closures.walk(ProjectObjects(orm), refs), key=lambda blob: blob.ref.is_record)
        with writing(other, blobs) as write:
            assert portable.install(write, records.read_many(write, refs)) == expected
    assert catalog.get_version(other, "f.png").record == figure.record
    assert (catalog.delete_artifact(orm, "data.csv"), audit.delete_session(orm, "s")) == (1, 1)
    assert {node.type for node in local.artifacts.lineage(figure).nodes if node.absent} == {"version", "execution"}


def test_the_command_line_revises_a_report(cli, work):
    write_files(work, {"r.md": "one"})
    v1 = cli.json("artifact", "declare", "r.md", "--reference", "f=artifact:f.png", cwd=work)
    cli("artifact", "materialize", "r.md", "1", "e.md", cwd=work)
    ids = ["--artifact-id", v1["artifact_id"], "--base-version-id", v1["version_id"]]
    assert cli.json("artifact", "declare", "e.md", *ids, cwd=work)["references"] == v1["references"]
    assert cli("artifact", "lineage", "r.md").stdout == "r.md@2\n  from r.md@1\n"
