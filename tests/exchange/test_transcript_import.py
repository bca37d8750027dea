import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from cas.references import digest_of
from sciencediscovery.exchange.transcripts.importing import import_file
from tests.support.exports import ASK, PUBLIC
from tests.support.helpers import refused, shared, stored_files, write_files
from versioning.records import closures


def chat(turns):
    messages = [ASK]
    for turn in range(turns):
        call = {"id": "same", "type": "function", "function": {"name": "weigh", "arguments": f'{{"n": {turn}}}'}}
        messages += [
            {"role": "assistant", "content": f"Turn {turn}.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "same", "content": f"{turn} g"},
        ]
    return messages


def atif(*steps, **fields):
    numbered = [{"step_id": number, "message": "", **step} for number, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.8", "agent": {"name": "a", "version": "1"}, "steps": numbered, **fields}


def saved(folder, value, name="run.json"):
    return write_files(folder, {name: value if isinstance(value, str | bytes) else json.dumps(value)}) / name


def image(path):
    return {"type": "image", "source": {"media_type": "image/png", "path": path}}


def delegating(path):
    return {"source": "agent", "observation": {"results": [{"subagent_trajectory_ref": [{"trajectory_path": path}]}]}}


def held_by(project, run):
    return {ref.digest for ref in closures.validate(project.backend, project.resolve(run))}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_runs_import_once_with_their_turns_and_their_bytes(project, name):
    path = shared(f"runs/{name}")
    imported = import_file(project, path)
    assert [(run.turns, run.status) for run in map(project.get_run, imported.runs)] == [
        (turns, "completed") for turns in PUBLIC[name]
    ]
    assert project.read(imported.source) == path.read_bytes()
    assert (imported.source.digest in held_by(project, imported.runs[-1])) == (len(imported.runs) == 1)
    assert "reconstructed" in [note.fidelity for note in project.read_turn(imported.runs[0], 0).fidelity]
    before = project.runs(), project.refs(), project.evaluations()
    assert import_file(project, path) == imported
    assert (project.runs(), project.refs(), project.evaluations()) == before


def test_rollouts_keep_their_rewards_times_and_whole_run_counts(local):
    first = import_file(local, shared("runs/openai-responses-science-3runs.jsonl")).runs[0]
    run = local.get_run(first)
    assert [(one.name, one.score) for one in local.evaluations()] == [("reward", 0), ("reward", 1), ("reward", 0)]
    assert (run.input_tokens, run.output_tokens, f"{run.started_at:%F}") == (176_436, 9_455, "2026-02-26")
    assert {(turn.input_tokens, turn.started_at, turn.finished_at) for turn in local.log(first)} == {(0, None, None)}


def test_compaction_shortens_the_history_and_not_the_transcript(local):
    imported = import_file(local, shared("runs/atif-v1.7-terminus2-continued"))
    turns = [local.read_turn(imported.runs[0], turn) for turn in range(7)]
    assert [len(turn.history) for turn in turns] == [1, 3, 5, 4, 6, 8, 10]
    assert all(message in turns[-1].transcript for turn in turns for message in turn.transcript + turn.history)
    assert [note.endswith("is absent.") for note in imported.notes] == [True] * 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows_is_the_same_runs(local, work, encoding):
    lines = [json.dumps({"messages": chat(turns)}, ensure_ascii=False) for turns in (1, 2, 2)]
    clean = import_file(local, saved(work, "\n".join(lines)))
    again = import_file(local, saved(work, ("\r\n\r\n".join(lines) + "\r\n").encode(encoding), "other.JSONL"))
    assert again.runs == clean.runs
    assert [run.turns for run in local.runs()] == [2, 2, 1]


def test_messages_may_stand_one_a_line_and_repeated_ids_are_answered_in_order(local, work):
    messages = chat(1)
    messages[1]["tool_calls"] += chat(2)[3]["tool_calls"]
    messages += [chat(2)[4], {"role": "tool", "tool_call_id": "lost", "content": "?"}, ASK]
    imported = import_file(local, saved(work, "\n".join(map(json.dumps, messages))))
    turn = local.read_turn(imported.runs[0], 0)
    assert [(result.call["args"], result.content) for result in turn.tool_results] == [
        ({"n": 0}, "0 g"),
        ({"n": 1}, "1 g"),
        ({}, "?"),
    ]
    assert (turn.model_input, turn.transcript, len(imported.notes)) == ({"messages": [ASK]}, messages, 1)


def test_an_anthropic_run_can_be_forked_in_its_own_dialect(project, work):
    messages = [
        ASK,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"n": 2**64 + 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "no", "is_error": True}]},
        {"role": "assistant", "content": "Done.", "usage": {"input_tokens": 5, "output_tokens": 2}},
    ]
    [run] = import_file(project, saved(work, {"model": "c", "system": "Be brief.", "messages": messages})).runs
    assert [(turn.tools, turn.tool_errors, turn.input_tokens) for turn in project.log(run)] == [
        (["f"], 1, 0),
        ([], 0, 5),
    ]
    assert project.read_turn(run, 1).model_input == {"model": "c", "system": "Be brief.", "messages": messages[:3]}
    assert project.fork(run, 0).messages == messages[:3]


def test_subagents_become_child_runs_and_images_are_stored(project, work):
    write_files(work, {"sub/plot.png": b"\x89PNG plot"})
    saved(work, atif({"source": "user", "message": [image("plot.png")]}, {"source": "agent"}), "sub/child.json")
    step = delegating("sub/child.json") | {"timestamp": "2026-01-02T03:00:00+01:00"}
    imported = import_file(project, saved(work, atif(step, delegating("run.json"))))
    [run], [child] = imported.runs, imported.subagents
    assert project.get_run(child).parent == run
    assert project.read_turn(run, 0).step.child_trajectories == [project.get_run(child).head]
    assert project.log(run)[0].started_at == datetime(2026, 1, 2, 2, tzinfo=UTC)
    assert project.read(project.read_turn(child, 0).history[0]["content"][0]["source"]["content"]) == b"\x89PNG plot"
    assert "leads back" in imported.notes[0]


def test_nothing_outside_the_folder_is_read(local, work, tmp_path):
    outside = saved(tmp_path, atif({"source": "agent", "message": "private"}), "x.png")
    write_files(work, {".env": outside.read_bytes(), "a\\b.png": outside.read_bytes()})
    (work / "link.png").symlink_to(outside)
    (work / "up").symlink_to(tmp_path)
    os.mkfifo(work / "pipe.png")
    paths = ["../x.png", str(outside), "a\\b.png", "C:x.png", outside.as_uri(), "link.png", "up/x.png", "pipe.png"]
    paths += ["%2e%2e/x.png", "x\0.png"]
    steps = [{"source": "user", "message": [*map(image, [*paths, ".env"])]}, *map(delegating, paths)]
    imported = import_file(local, saved(work, atif(*steps, continued_trajectory_ref="../x.png")))
    assert (len(imported.notes), imported.subagents) == (2 * len(paths) + 2, [])
    assert not local.has(digest_of(outside.read_bytes()))


GOOD = json.dumps({"messages": chat(1)})


@pytest.mark.parametrize(
    ("text", "code", "naming"),
    [
        (f"{GOOD}\n{GOOD[:-9]}", "INVALID_JSON", "Line 2"),
        (f'{GOOD}\n\n{{"a": 1}}', "UNKNOWN_TRANSCRIPT", "Line 3"),
        (f"{GOOD}\n{json.dumps(atif({'source': 'robot'}))}", "INVALID_TRANSCRIPT", "step 1"),
        (f'{GOOD}\n[{{"role": "user", "content": {"[" * 300}{"]" * 300}}}]', "LIMIT_EXCEEDED", "Line 2"),
        (json.dumps(atif(schema_version="ATIF-v2.0")), "UNKNOWN_TRANSCRIPT", "ATIF 1"),
        (" \n", "UNKNOWN_TRANSCRIPT", "empty"),
        ('[{"role": "user", "content": "é"}]'.encode("cp1252"), "INVALID_JSON", "UTF-8"),
    ],
    ids=range(7),
)
def test_a_bad_file_publishes_nothing(local, work, text, code, naming):
    with refused(code, naming):
        import_file(local, saved(work, text))
    assert (local.runs(), stored_files(local.data_dir)) == ([], {})


def test_an_interrupted_import_goes_on_where_it_stopped(project, work, scale):
    messages = chat(turns := scale(12, 2_000))
    path = saved(work, {"messages": messages, "reward": 0.5})

    def interrupt(text):
        if "turn 8 " in text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_file(project, path, progress=interrupt)
    assert [(run.turns, run.status) for run in project.runs()] == [(7, "running")]
    [run] = import_file(project, path).runs
    assert [(run.turns, run.status) for run in project.runs()] == [(turns, "completed")]
    assert (project.read_turn(run, -1).transcript, project.evaluations(run)[0].score) == (messages, 0.5)


def test_imports_of_one_file_at_once_agree(remote, work):
    path = saved(work, {"messages": chat(10), "reward": 1})
    with ThreadPoolExecutor(3) as pool:
        assert len({found.runs[0] for found in pool.map(lambda _: import_file(remote, path), range(3))}) == 1
    assert ([run.turns for run in remote.runs()], len(remote.evaluations())) == ([10], 1)


def test_importing_again_leaves_a_resumed_run_to_its_runner(local, work):
    [run] = import_file(local, path := saved(work, chat(1))).runs
    local.resume(run)
    assert import_file(local, path).runs == [run]
    assert local.get_run(run).status == "running"


def test_a_conversation_without_a_reply_is_kept(local, work):
    [run] = import_file(local, saved(work, [ASK])).runs
    assert local.resume(run).messages == [ASK]


def test_plain_http_imports_the_body_and_reads_no_file(http, remote, server, project_name):
    body = json.dumps(atif({"source": "agent", "message": [image("README.png")]})).encode("utf-16")
    imported = http.post("transcripts", content=body).json()
    assert remote.get_run(imported["runs"][0]).turns == 1
    assert remote.read(imported["source"]) == body
    assert "no side files" in imported["notes"][0]
    assert http.post("transcripts", content=b"{").json()["code"] == "INVALID_JSON"
    with server.http(project_name, "reader") as reader:
        assert reader.post("transcripts", content=body).status_code == 403


@pytest.mark.parametrize("number", [5, 5.0, "5"])
def test_counts_and_rewards_are_read_however_a_table_wrote_them(local, work, number):
    step = {"source": "agent", "metrics": {"prompt_tokens": number, "completion_tokens": "n/a"}}
    run = local.get_run(import_file(local, saved(work, atif(step, reward=number, score="n/a"))).runs[0])
    assert (run.input_tokens, run.output_tokens, [one.score for one in local.evaluations()]) == (5, 0, [5])


@pytest.mark.parametrize("reward", ["NaN", "-Infinity", "1e999", '"n/a"'])
def test_a_reward_that_is_no_finite_number_is_noted(local, work, reward):
    text = f'{{"messages": {json.dumps(chat(1))}, "rewards": {{"speed": {reward}, "style": 1, "none": null}}}}'
    [note] = import_file(local, saved(work, text)).notes
    assert "'speed'" in note
    assert [one.name for one in local.evaluations()] == ["style"]


@pytest.mark.parametrize("layout", ["{}\r\n{}\r\n", "[{}, {}]"])
def test_a_run_holds_only_its_own_part_of_a_file_which_stays_until_the_last_run_goes(local, work, layout):
    parts = [json.dumps({"messages": [{"role": "assistant", "content": said}]}) for said in ("shared", "private")]
    imported = import_file(local, path := saved(work, layout.format(*parts)))
    local.export_run(imported.runs[0], work / "out")
    exported = b"".join(
        gzip.decompress(content) if (content := blob.read_bytes()).startswith(b"\x1f\x8b") else content
        for blob in (work / "out/blobs/sha256").iterdir()
    )
    assert b"shared" in exported
    assert b"private" not in exported
    assert layout[0] == "[" or parts[0].encode() in exported
    for run in imported.runs:
        local.gc(ignore_leases=True)
        assert local.read(imported.source) == path.read_bytes()
        assert not local.verify().damaged
        local.delete_run(run)
    local.gc(ignore_leases=True)
    assert not stored_files(local.data_dir)
