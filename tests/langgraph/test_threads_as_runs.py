from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

import sciencediscovery as sd
from sciencediscovery.langgraph import Checkpointer
from sciencediscovery.protocol.checkpoints import PutCheckpoint, Shown
from tests.support import graphs
from tests.support.browsing import text_of
from tests.support.graphs import CHAT, agent, chain, delta_chat, echo, put, said, say, thread, values_of
from tests.support.helpers import chat_turn, stored_files

writer, every_turn_is_shown = graphs.writer, graphs.every_turn_is_shown  # Fixtures.


def test_a_thread_reads_as_a_run(writer):
    saver = Checkpointer(writer, agent="analyst")
    say(agent(saver), "What is in A3?")
    [run] = writer.runs()
    assert (run.id, run.agent, run.status, run.input_tokens) == ("t", "analyst", "completed", 11)
    assert [(turn.said, turn.tools) for turn in writer.log("t")] == [
        ("Measuring.", []),
        ("", ["measure"]),
        ("", ["note"]),
        ("It is 0.42.", []),
    ]
    [result] = writer.read_turn("t", 1).tool_results
    assert (result.call["args"], result.content) == ({"well": "A3"}, "0.42")
    last = writer.read_turn("t", 3)
    assert [message["role"] for message in last.model_input] == ["user", "assistant", "tool"]
    assert (last.state["plan"], last.state["__langgraph__"]["nodes"]) == ("report", ["answer"])
    assert "reconstructed" in [note.fidelity for note in last.fidelity]
    assert saver.turn_of(thread(checkpoint_id=last.state["__langgraph__"]["checkpoint_id"])) == ("t", 3)


def test_a_failed_node_fails_the_run_until_it_succeeds(local, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", secret := 's3"cret\\' + "x" * 20)
    outcomes = [ValueError(f"bad key {repr(secret)[1:-1]}"), None]

    def node(_state):
        if error := outcomes.pop(0):
            raise error
        return {"note": secret}

    graph = chain(Checkpointer(local), {"note": str}, node=node)
    with pytest.raises(ValueError, match="bad key"):
        graph.invoke({"note": ""}, thread())
    run = local.get_run("t")
    assert (run.status, run.error) == ("failed", "ValueError: bad key [REDACTED:LAB_API_KEY]")
    graph.invoke(None, thread())
    assert (local.get_run("t").status, local.get_run("t").error) == ("completed", "")
    assert graph.get_state(thread()).values["note"] == secret
    assert local.read_turn("t", 0).state["note"] == "[REDACTED:LAB_API_KEY]"


def test_a_subgraph_is_a_subagent(writer):
    say(chain(Checkpointer(writer), CHAT, helper=echo(None)), "hello")
    [child] = writer.runs(agent="helper")
    assert (child.parent, child.session, child.status) == ("t", "t", "completed")
    assert said(writer, child.id) == ["hello", "re: hello"]
    assert writer.read_turn("t", 0).step.child_trajectories == [child.head]


def test_writers_that_race_on_a_thread_each_get_a_branch(writer):
    savers = [Checkpointer(writer) for _ in range(3)]
    say(echo(savers[0]), "start")
    start = savers[0].get_tuple(thread()).config
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda index: say(echo(savers[index % 3]), f"{index}", start), range(6)))
    assert results == [["start", "re: start", f"{index}", f"re: {index}"] for index in range(6)]
    assert sorted(said(writer, run.id) for run in writer.runs()) == results


def test_deleting_a_thread_deletes_only_its_own_runs(writer):
    with writer.start_run("ordinary", run_id="t", session="t") as run:
        chat_turn(run, [])
    saver = Checkpointer(writer)
    say(chain(saver, CHAT, helper=echo(None)), "hello")
    own, _turn = saver.turn_of(thread())
    writer.fork(own, 0, fork_id="fork").finish()
    writer.start_run("ordinary", run_id="child", parent=own).finish()
    record = saver._reader.find("t", "", None).record
    claim = PutCheckpoint("t", "", "claim", record, shown=Shown(start=writer.get_run("t").start))
    assert not writer.backend.call(claim).is_shown

    saver.delete_thread("t")
    assert sorted(run.id for run in writer.runs()) == ["child", "fork", "t"]
    assert said(writer, "fork") == ["hello", "re: hello"]


def test_a_deleted_thread_is_collected_and_a_stale_writer_starts_afresh(local, cli, work):
    (work / "data.csv").write_text("1,2")
    stale = echo(Checkpointer(local, workspace=work))
    text = "x" * 5000
    say(stale, text)
    Checkpointer(local).delete_thread("t")
    cli("gc", "--ignore-leases")
    assert stored_files(local.data_dir) == {}
    assert say(stale, text) == [text, f"re: {text}"]
    local.validate_closure(local.get_run("t").head)


def test_a_thread_outlives_its_run_but_not_its_project(local, cli):
    cli("project", "create", "lab")
    project = sd.connect(local.data_dir, project="lab")
    graph = echo(Checkpointer(project))
    say(graph, "one")
    cli("delete", "run", "t", "--yes", "--project", "lab")
    cli("gc", "--ignore-leases", "--project", "lab")
    assert say(graph, "two") == ["one", "re: one", "two", "re: two"]
    [run] = project.runs()
    assert said(project, run.id) == ["one", "re: one", "two", "re: two"]
    cli("delete", "project", "lab", "--yes")
    cli("gc", "--ignore-leases")
    assert stored_files(local.data_dir) == {}


def test_a_checkpoint_is_stored_even_if_it_cannot_be_shown(local, caplog):
    saver, odd = Checkpointer(local), generate_checkpoint(channel_values={"kept": 1}, versions_seen={"node": 7})
    assert values_of(saver, saver.put(thread(), odd, {"source": "loop"}, {})) == {"kept": 1}
    assert "not shown as a turn" in caplog.text
    caplog.clear()


def test_what_json_cannot_hold_is_named_in_the_run(local):
    put(Checkpointer(local), thread(), raw=b"\xff", fit={"weights": np.zeros(10_000), "bias": np.ones(2)})
    state = local.read_turn("t", 0).state
    assert (state["raw"], state["fit"]) == ("<bytes>", {"weights": "<ndarray of 80,000 bytes>", "bias": [1.0, 1.0]})


def test_the_functional_api_resumes_without_repeating_a_task(local):
    calls = []

    @task
    def measure(well):
        calls.append(well)
        return 0.42

    @entrypoint(checkpointer=Checkpointer(local))
    def assay(well):
        return [measure(well).result(), interrupt("Accept?")]

    assay.invoke("A3", thread())
    assert (assay.invoke(Command(resume=True), thread()), calls) == ([0.42, True], ["A3"])
    assert (local.get_run("t").status, local.log("t")[0].tools) == ("completed", ["assay"])


@pytest.mark.parametrize("channels", [CHAT, delta_chat(3)])
def test_nested_interrupts_trimming_and_replays_match_langgraphs_own_saver(local, channels):
    def story(new_saver):
        def graph():
            inner = chain(None, CHAT, echo=echo(None), ask=lambda _: {"messages": [AIMessage(interrupt("Well?"))]})
            trim = lambda state: {"messages": [RemoveMessage(state["messages"][0].id)]}  # noqa: E731
            return chain(new_saver(), channels, inner=inner, trim=trim)

        for word in ("one", "two"):
            say(graph(), word)
            graph().invoke(Command(resume=f"yes to {word}"), thread())
        past = [state for state in graph().get_state_history(thread()) if state.next == ("inner",)]
        graph().invoke(None, past[-1].config)
        graph().invoke(Command(resume="no"), thread())
        return [
            (state.next, state.metadata["step"], [message.content for message in state.values.get("messages", [])])
            for state in graph().get_state_history(thread())
        ]

    memory = InMemorySaver()
    assert story(lambda: Checkpointer(local)) == story(lambda: memory)
    assert said(local, "t") == ["one", "re: one", "yes to one", "two", "re: two", "yes to two"]
    assert said(local, Checkpointer(local).turn_of(thread())[0]) == ["one", "re: one", "no"]


def test_the_browser_shows_a_threads_conversation_as_reconstructed(local, visit):
    say(agent(Checkpointer(local)), "What is in A3?")
    assert "It is 0.42." in text_of(visit("runs/t/"))
    page = text_of(visit("runs/t/turns/3/"))
    assert "It is 0.42." in page
    assert "reconstructed" in page.lower()
    assert "What is in A3?" in text_of(visit("runs/t/turns/3/input/"))
