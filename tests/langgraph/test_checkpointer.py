import asyncio
import operator
import signal
import subprocess
import sys
import time
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command, Send, interrupt

import sciencediscovery as sd
from sciencediscovery.langgraph import Checkpointer, writer_cache
from tests.support import graphs
from tests.support.graphs import CHAT, chain, delta_chat, echo, experiment, put, said, say, size, thread, values_of
from tests.support.harness import ROOT, environment
from tests.support.helpers import refused

writer, every_turn_is_shown = graphs.writer, graphs.every_turn_is_shown  # Fixtures.


def test_the_whole_conformance_suite_passes(writer):
    @checkpointer_test(name="sciencediscovery")
    async def factory():
        yield Checkpointer(writer)

    results = asyncio.run(validate(factory)).results
    assert len(results) >= 8
    assert {name: result.failures for name, result in results.items() if not result.passed} == {}
    assert all(result.tests_passed for result in results.values())


@pytest.mark.parametrize("backend", ["local", "remote"])
def test_a_killed_graph_resumes_and_travels_back_in_time(backend, request, tmp_path, work, project_name):
    if backend == "local":
        project = request.getfixturevalue("local")
        variables = {"data_dir": project.data_dir}
    else:
        server = request.getfixturevalue("server")
        variables = {"url": server.url, "token": server.token(project_name, "writer")}
        project = sd.connect(server.url, token=variables["token"])
    doomed = subprocess.Popen(
        [sys.executable, "-m", "tests.support.graphs", work], env=environment(**variables), cwd=ROOT
    )
    assert doomed.wait() == -signal.SIGKILL
    assert (project.get_run("t").turns, project.get_run("t").status) == (3, "running")

    Checkpointer(project).restore_workspace(thread(), elsewhere := tmp_path / "elsewhere")
    graph = experiment(Checkpointer(project, workspace=elsewhere), elsewhere)
    log = graph.invoke(None, thread())["log"]
    assert [line.endswith(f" {doomed.pid}") for line in log] == [True, True, True, False, False]
    assert [turn.files_added for turn in project.log("t")] == [1] * 5
    assert project.get_run("t").status == "completed"

    [past] = [state for state in graph.get_state_history(thread()) if state.next == ("step2",)]
    saver = Checkpointer(project, workspace=(branch := tmp_path / "branch"))
    saver.restore_workspace(past.config, branch)
    assert sorted(path.name for path in branch.iterdir()) == ["0.txt", "1.txt"]
    graph = experiment(saver, branch)
    log = graph.invoke(None, graph.update_state(past.config, {"dose": 9}))["log"]
    assert [line[3] for line in log] == [*"55999"]
    fork = project.get_run(saver.turn_of(thread())[0])
    assert (fork.forked_from, fork.first_turn, fork.turns, fork.session) == ("t", 2, 6, "t")
    assert project.read_turn("t", -1).state["dose"] == 5
    project.validate_closure(fork.head)


def test_an_async_graph_is_interrupted_and_goes_on(writer):
    graph = chain(Checkpointer(writer), {"answer": str}, ask=lambda _: {"answer": interrupt("Go on?")})

    async def converse():
        await graph.ainvoke({"answer": ""}, thread())
        assert (await graph.aget_state(thread())).interrupts[0].value == "Go on?"
        assert writer.get_run("t").status == "running"
        return await graph.ainvoke(Command(resume="yes"), thread())

    assert asyncio.run(converse()) == {"answer": "yes"}
    assert writer.get_run("t").status == "completed"


def test_files_are_those_of_the_checkpoint_though_it_is_stored_later(local, work, tmp_path):
    class Slow(Checkpointer):
        def put(self, *arguments):
            time.sleep(0.05)
            return super().put(*arguments)

    graph = experiment(saver := Slow(local, workspace=work, exclude=["4.*"]), work)
    graph.invoke({"dose": 1}, thread())
    assert [turn.files_added for turn in local.log("t")] == [1, 1, 1, 1, 0]
    saver.restore_workspace(thread(), work)
    with refused("CHECKPOINT_NOT_FOUND"):
        saver.restore_workspace(thread("other"), tmp_path / "new")
    with refused("NO_WORKSPACE"):
        saver.restore_workspace(put(Checkpointer(local), thread("bare")), tmp_path / "new")


def test_any_text_is_a_thread_id(writer):
    saver = Checkpointer(writer)
    names = ["a/b c", "a%2Fb c", "..", "", "T", "t", "nul\0\n", "\ud800", "é😀", "x" * 5000, "'; --", 7]
    for index, name in enumerate(names):
        put(saver, thread(name, checkpoint_ns=f"{name}|ns" if index % 2 else ""), index=index)
    for index, name in enumerate(names):
        [found] = saver.list(thread(name))
        assert found.config["configurable"]["thread_id"] == str(name)
        assert values_of(saver, found.config) == {"index": index}
    assert len(writer.runs()) == len(names)


def test_what_was_changed_in_place_is_stored_as_it_now_is(local):
    saver, config = Checkpointer(local), thread()
    messages = [AIMessage(f"{index}" * 99, id=f"{index}", additional_kwargs={"n": 1}) for index in range(80)]
    arrays = [np.zeros((2, 3)) for _ in range(40)]
    first = put(saver, config, messages=messages, arrays=arrays)
    messages[3].content = "edited"
    messages[40].additional_kwargs["n"] = True
    arrays[1].shape = (3, 2)
    stored = values_of(Checkpointer(local), put(saver, first, messages=messages, arrays=arrays))
    assert stored["messages"] == messages
    assert stored["messages"][40].additional_kwargs["n"] is True
    assert [array.shape for array in stored["arrays"][:3]] == [(2, 3), (3, 2), (2, 3)]
    values_of(saver, first)["messages"][3].content = "a reader's own copy"
    assert values_of(saver, first)["messages"][3].content == "3" * 99


def test_values_read_back_as_langgraphs_own_serialiser_gives_them(local):
    saver = Checkpointer(local)
    leaves = (
        st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.binary() | st.text().map(lambda s: s * 90)
    )
    values = st.recursive(
        leaves | st.builds(AIMessage, st.text()),
        lambda inner: (
            st.builds(operator.mul, st.lists(inner), st.sampled_from([1, 1, 20]))
            | st.tuples(inner, inner)
            | st.dictionaries(st.text() | st.integers(0, 9) | st.just((1, 2)), inner)
            | st.builds(Send, st.just("node"), inner)
        ),
        max_leaves=8,
    )

    def check(value):
        expected = saver.serde.loads_typed(saver.serde.dumps_typed({"value": value}))
        assert repr(values_of(Checkpointer(local), put(saver, thread(), value=value))) == repr(expected)

    settings(max_examples=40)(given(values)(check))()
    check([0.5 * index for index in range(2000)])
    check({index: [index] * 40 for index in range(99)})
    check({(index, 0): [index] * 40 for index in range(99)})


@pytest.mark.parametrize("channels", [CHAT, delta_chat(7), {"messages": Annotated[list, TranscriptChannel]}])
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_each_kind_of_channel_survives_new_processes_copies_and_pruning(local, channels, durability):
    expected = []
    for index in range(6):
        saver = saver if index % 2 else Checkpointer(local)  # noqa: F821
        expected += [f"{index}", f"re: {index}"]
        config = thread() | {"metadata": {"run_id": f"run-{index}"}}
        assert say(echo(saver, channels), f"{index}", config, durability=durability) == expected
    assert said(local, "t") == expected
    assert len(local.runs()) == 1

    saver.copy_thread("t", "copy")
    saver.delete_for_runs(["run-0", "run-4"])
    assert {found.metadata["run_id"] for found in saver.list(thread())} == {"run-1", "run-2", "run-3", "run-5"}
    saver.prune(["copy"])
    assert len(list(saver.list(thread("copy")))) == 1
    for name in ("copy", "t"):
        assert say(echo(Checkpointer(local), channels), "x", thread(name)) == [*expected, "x", "re: x"]
        assert said(local, saver.turn_of(thread(name))[0]) == [*expected, "x", "re: x"]


def test_storage_grows_with_what_is_new(local, scale):
    graph, sizes = echo(Checkpointer(local)), []
    for _ in range(2):
        for index in range(scale(24, 400)):
            say(graph, f"{len(sizes)} {index} " + "x" * 8192)
        sizes.append(size(local))
    assert sizes[1] - sizes[0] < 1.3 * sizes[0]  # Storing each checkpoint whole would give 3.


def test_an_encrypted_thread_leaves_no_plain_text_and_is_stored_once(local):
    class Cipher:
        def encrypt(self, plaintext):
            return "flip", np.random.default_rng().bytes(8) + plaintext[::-1]

        def decrypt(self, _name, ciphertext):
            return ciphertext[:7:-1]

    for index in range(10):
        graph = echo(Checkpointer(local, serde=EncryptedSerializer(Cipher())))
        assert len(say(graph, f"confidential {index} " + "x" * 20_000)) == 2 * index + 2
    assert local.runs() == []
    assert not any(b"confidential" in path.read_bytes() for path in local.data_dir.rglob("*") if path.is_file())
    assert size(local) < 10 * 5 * 20_000


def test_parallel_tasks_keep_their_order_and_store_a_shared_state_once(local):
    def fan_out(state):
        return Command(goto=[Send("work", {**state, "index": index}) for index in range(12)])

    builder = chain(None, {"data": list, "done": Annotated[list, operator.add]}, fan_out=fan_out).builder
    builder.compiled = False
    builder.add_node("work", lambda given: {"done": [given["index"]]})
    graph = builder.compile(checkpointer=Checkpointer(local))
    graph.invoke({"data": [f"{index}" * 50_000 for index in range(10)]}, thread())
    _, fanned, *_ = graph.get_state_history(thread())
    assert [one.result for one in fanned.tasks] == [{"done": [index]} for index in range(12)]
    assert size(local) < 1_500_000


def test_lists_page_and_filter(local):
    saver, config = Checkpointer(local, runs=False), thread()
    for step in range(150):
        config = saver.put(config, generate_checkpoint(), {"step": step, "tags": {"odd": step % 2}}, {})
    assert [found.metadata["step"] for found in saver.list(None)] == list(range(149, -1, -1))
    found = saver.list(thread(), filter={"tags": {"odd": 0}}, before=config, limit=70)
    assert [one.metadata["step"] for one in found] == list(range(148, 8, -2))
    assert list(saver.list(thread(), limit=0)) == []


def test_another_projects_threads_are_absent(server, project_name):
    ours, theirs = (Checkpointer(server.connect(project_name + end, "writer")) for end in "ab")
    config = put(theirs, thread(), secret=1)
    ours.copy_thread("t", "copy")
    ours.delete_thread("t")
    assert (ours.get_tuple(config), list(ours.list(None))) == (None, [])
    reader = Checkpointer(server.connect(project_name + "b", "reader"))
    assert values_of(reader, config) == {"secret": 1}
    with refused("ROLE_REQUIRED"):
        reader.delete_thread("t")


def test_memory_is_bounded_however_many_threads_there_are(local, monkeypatch):
    monkeypatch.setattr(writer_cache, "_BUDGET", 2_000_000)
    graph = echo(saver := Checkpointer(local))
    for index in range(20):
        say(graph, "one", thread(index))
    assert len(saver._writers._entries) < 8
    assert say(graph, "two", thread(0)) == said(local, "0") == ["one", "re: one", "two", "re: two"]
