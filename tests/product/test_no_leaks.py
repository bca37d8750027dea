"""Made-up secrets are sent in by every way, and then looked for in every byte of the store and of its exports."""

import gzip
import json
import re
import sys
import uuid
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.helpers import stored_files, write_files


def made_up():
    """A secret with characters that JSON, Python and URLs escape. Its two long words survive any escaping."""
    return f"{uuid.uuid4().hex}\"\\/é'+{uuid.uuid4().hex}"


def pem():
    return "-----BEGIN PRIVATE " + f"KEY-----\n{uuid.uuid4().hex}/+\n{uuid.uuid4().hex}\n-----END PRIVATE KEY-----\n"


@pytest.fixture
def assert_nowhere(tmp_path):
    began = tmp_path.stat().st_mtime  # A server's store also has the files of earlier tests, which we need not read.

    def check(secrets, project, data_dir, runs=()):
        exports = tmp_path / "exports"
        for run in runs:
            project.export_run(run, exports / run, allow_secrets=True)
            project.export_run(run, exports / f"{run}.json", format="atif", allow_secrets=True)
        files = {path for folder in (Path(data_dir), exports) for path in folder.rglob("*") if path.is_file()}
        words = [word.encode() for secret in secrets for word in re.findall("[0-9a-f]{32}", secret)]
        assert words
        for path in {*files, *stored_files(data_dir)}:
            try:
                content = b"" if path in files and path.stat().st_mtime < began else path.read_bytes()
            except FileNotFoundError:  # A server's temporary file.
                continue
            content = gzip.decompress(content) if content.startswith(b"\x1f\x8b\x08") and path in files else content
            assert not [word for word in words if word in content], content[:2_000]

    return check


def is_labelled(project, run, turn):
    return "redacted" in [note.fidelity for note in project.read_turn(run, turn).fidelity]


def test_the_sdk_stores_no_secret(project, store_dir, work, monkeypatch, assert_nowhere):
    secrets = in_variable, in_behavior, in_header, in_subagent = pem(), made_up(), made_up(), made_up()
    monkeypatch.setenv("SIGNING_KEY", in_variable)
    quoted = {"all": [in_variable, in_behavior, in_header]}
    call = {"id": "1", "type": "function", "function": {"name": "sign", "arguments": json.dumps(quoted)}}
    reply = openai.types.chat.ChatCompletion.model_construct(
        choices=[{"index": 0, "message": {"role": "assistant", "tool_calls": [call]}}]
    )
    request = {"messages": [{"role": "user", "content": "Sign."}], "extra_headers": {"X-Auth-Token": in_header}}
    behavior = {"models": [{"client_secret": in_behavior}]}

    def fail():
        with project.start_run("a", run_id="run", behavior=behavior, workspace=work) as run:
            with run.turn(request) as turn:
                turn.retry(error=ValueError(quoted))
                turn.model_result(reply)
                turn.run_tool(reply.choices[0].message.tool_calls[0], lambda **arguments: arguments)
                turn.event("note", text=json.dumps(quoted))
                turn.state["seen"] = repr(quoted)
                turn.execute(["printf", "%s", in_header], echo=False)
                turn.audit("web-fetch", url="https://a.example", error=repr(quoted))
                with run.subagent("b", behavior={"api_key": in_subagent}) as child, child.turn([]) as inner:
                    use = {"type": "tool_use", "id": "2", "name": "sign", "input": quoted}
                    inner.model_result(anthropic.types.Message.model_construct(role="assistant", content=[use]))
                    inner.tool_result(use, quoted)
                turn.event("note", text=in_subagent)
            with run.turn([]):
                raise RuntimeError(quoted)

    with pytest.raises(RuntimeError):
        fail()
    project.evaluate("run", "score", 0, rationale=json.dumps(quoted))
    assert_nowhere(secrets, project, store_dir, ["run"])
    past = project.read_turn("run", 0)
    masked = {"all": ["[REDACTED:SIGNING_KEY]\n", "[REDACTED:client_secret]", "[REDACTED:X-Auth-Token]"]}
    assert json.loads(past.transcript[1]["tool_calls"][0]["function"]["arguments"]) == masked
    assert json.loads(past.transcript[2]["content"]) == masked
    assert is_labelled(project, "run", 0)

    with project.start_run("a") as clean, clean.turn([]) as turn:
        turn.model_result("Nothing to hide.")
    assert not is_labelled(project, clean.id, 0)


def test_a_variable_that_a_tool_sets_is_masked_in_that_turn(local, monkeypatch, assert_nowhere):
    secret = made_up()

    def load_dotenv():
        monkeypatch.setenv("LAB_API_KEY", secret)
        return {"loaded": secret}

    with local.start_run("a") as run, run.turn([]) as turn:
        turn.run_tool({"id": "1", "name": "load", "args": {}}, load_dotenv)
    assert local.read_turn(run.id, 0).tool_results[0].content == {"loaded": "[REDACTED:LAB_API_KEY]"}
    assert_nowhere([secret], local, local.data_dir)


def test_plain_json_stores_no_secret_that_a_later_request_quotes(http, remote, server, assert_nowhere):
    secrets = in_behavior, in_request = made_up(), made_up()

    def post(route, **body):
        response = http.post(route, json=body)
        assert response.is_success, response.text

    post("runs", agent="a", id="run", behavior={"mcpServers": {"db": {"env": {"DB_PASS": in_behavior}}}})
    for error in (f"401: {in_request} is wrong", json.dumps({"sent": secrets})):
        post("runs/run/attempts", request={"api_key": in_request, "messages": []})
        post("runs/run/failures", error=error)
    result = {"call": {"id": "1", "name": "env", "args": {}}, "content": {"DB_PASS": in_behavior}}
    post("runs/run/turns", request=[], reply=repr(in_request), tool_results=[result])
    post("runs/run/finish", status="failed", error=f"Gave up on {in_request}")
    assert remote.get_run("run").error == "Gave up on [REDACTED:api_key]"
    assert_nowhere(secrets, remote, server.data_dir, ["run"])


def test_plain_json_stores_no_secret_that_it_sees_only_escaped_in_a_call(http, remote, server, assert_nowhere):
    secret = made_up()
    call = {"id": "1", "type": "function", "function": {"name": "sign", "arguments": json.dumps({"with": secret})}}
    http.post("runs", json={"agent": "a", "id": "run", "behavior": {"api_key": secret}}).raise_for_status()
    turn = {"request": [], "reply": {"tool_calls": [call]}, "tool_results": [{"call": call, "content": "Signed."}]}
    http.post("runs/run/turns", json=turn).raise_for_status()
    assert_nowhere([secret], remote, server.data_dir, ["run"])


def test_a_command_stores_no_secret(local, work, monkeypatch, assert_nowhere):
    secrets = printed, unknown, passed, in_option, in_url = pem(), made_up(), made_up(), made_up(), uuid.uuid4().hex
    variables = {"GH_PAT": printed, "LAB_DB": unknown, "PIP_INDEX_URL": f"https://lab:{in_url}@pypi.example/simple"}
    for name, value in (variables | {"OMP_NUM_THREADS": "4"}).items():
        monkeypatch.setenv(name, value)
    script = """
import json, os, sys
print(" " * (2**20 - 50), json.dumps([os.environ[name] for name in ("GH_PAT", "DB_PASS", "PIP_INDEX_URL")]))
sys.exit(repr(sys.argv))
"""
    command = [sys.executable, "show.py", "--password", in_option]
    env = {"DB_PASS": passed, "LAB_KEY": "short", "SEED": "7"}
    done = local.execute(command, workspace=write_files(work, {"show.py": script}), env=env, echo=False)
    line = local.execute(f"true --api-key {(in_line := uuid.uuid4().hex)} && true", workspace=work)
    assert line.fields.command == "true --api-key [REDACTED:api-key] && true"
    assert_nowhere([*secrets, in_line], local, local.data_dir)
    index = "https://lab:[REDACTED:PIP_INDEX_URL]@pypi.example/simple"
    assert json.loads(done.stdout) == ["[REDACTED:GH_PAT]\n", "[REDACTED:DB_PASS]", index]
    expected = {
        "LAB_DB": "[NOT RECORDED]",
        "GH_PAT": "[NOT RECORDED]",
        "DB_PASS": "[REDACTED:DB_PASS]",
        "LAB_KEY": "[REDACTED:LAB_KEY]",
        "SEED": "7",
        "OMP_NUM_THREADS": "4",
        "PIP_INDEX_URL": index,
    }
    assert json.loads(local.read(done.fields.environment)).items() >= expected.items()


@pytest.mark.parametrize(("copies", "encoding"), [(1, "utf-8"), (2, "utf-16")])
def test_an_import_stores_no_secret(local, tmp_path, monkeypatch, assert_nowhere, copies, encoding):
    secrets = in_variable, in_header = pem(), made_up()
    monkeypatch.setenv("SIGNING_KEY", in_variable)
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": json.dumps(secrets)}]
    line = json.dumps({"request": {"messages": messages, "extra_headers": {"X-Auth-Token": in_header}}})
    (tmp_path / "log.jsonl").write_text(f"{line}\n" * copies, encoding)
    imported = local.import_path(tmp_path / "log.jsonl")
    assert imported.notes == ["The source holds credentials, which are masked in the stored copy."]
    assert is_labelled(local, imported.runs[0], 0)
    in_utf16 = re.findall("[0-9a-f]{32}", in_header)[0].encode("utf-16-le")
    assert not any(in_utf16 in path.read_bytes() for path in stored_files(local.data_dir))
    assert_nowhere(secrets, local, local.data_dir, imported.runs)
