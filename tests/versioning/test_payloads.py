"""What users give us is kept exactly, stored once, and free of credentials."""

import dataclasses
import datetime
import enum
import itertools
import math
import os
import random

import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sciencediscovery as sd
from cas.blobs import Blob
from tests.support.helpers import chat_turn, refused, stored_files, write_files
from versioning import records
from versioning.payloads.reader import PayloadReader
from versioning.payloads.reopening import reopened
from versioning.payloads.sequences import Sequence, span_of
from versioning.payloads.writer import PayloadWriter
from versioning.records import closures

KEY = "sk-proj-0123456789abcdefABCDEF"


class Memory(dict):
    def add(self, blob):
        assert all(dependency in self for dependency in blob.dependencies)
        self[blob.ref] = blob.content

    def fetch(self, refs):
        return (Blob(ref, self[ref]) for ref in refs)


def recorded(project, value):
    """`value` as it comes back from each place where a turn can hold one."""
    with project.start_run(agent="a") as run, run.turn({"messages": [value]}) as turn:
        turn.model_result(value)
        turn.tool_result({"id": "1", "name": "tool", "args": {}}, value)
        turn.state["value"] = value
    past = project.read_turn(run.id, 0)
    return [past.model_input["messages"][0], past.model_result, past.tool_results[0].content, past.state["value"]]


@pytest.mark.parametrize(
    "value",
    [
        {"p": math.nan, "lr": math.inf, "z": -0.0, "one": [1, 1.0, True]},
        [2**53, 2**53 + 1, 2**64 + 1, -(10**400)],
        {"nul": "a\0b" * 200, "half": "\ud83d" * 300, "\udc00": "\ud800", "z": 1, "a": 2},
        {"pool": "A3", "digest": "trypsin"},
        {"pool": "data", "digest": "sha256:" + "0" * 64, "size": 1, "mediaType": "x", "padding": "p" * 5000},
    ],
    ids=["floats", "integers", "text", "assay", "looks like a reference"],
)
def test_scientific_values_read_back_exactly(project, value):
    assert [repr(found) for found in recorded(project, value)] == [repr(value)] * 4


def test_neighbouring_large_integers_have_their_own_digests_and_digits(remote, http):
    digests = set()
    for number in (2**53, 2**53 + 1, 2**64 + 1):
        with remote.start_run(agent="a") as run, run.turn([number]):
            pass
        digests.add(remote.read_turn(run.id, 0).step.model_context)
        assert f'"model_input":[{number}]' in http.get(f"runs/{run.id}/turns/0").text
    assert len(digests) == 3


def test_numpy_values_dataclasses_and_models_are_converted(local):
    @dataclasses.dataclass
    class Fit:
        slope: float

    class Sample(pydantic.BaseModel):
        taken: datetime.date
        extra: dict

    class Unit(enum.StrEnum):
        GRAM = "g"

    sample = Sample(taken=datetime.date(2020, 1, 2), extra={"p": math.inf})
    value = [
        np.float64(1.5),
        np.int64(7),
        np.bool_(True),
        np.eye(2),
        Fit(np.float32(0.5)),
        sample,
        (Unit.GRAM,),
        {np.int64(3): 1},
    ]
    expected = [
        1.5,
        7,
        True,
        [[1.0, 0.0], [0.0, 1.0]],
        {"slope": 0.5},
        {"taken": "2020-01-02", "extra": {"p": math.inf}},
        ["g"],
        {"3": 1},
    ]
    assert repr(recorded(local, value)) == repr([expected] * 4)


@pytest.mark.parametrize(
    "value",
    [pd.DataFrame({"a": [1]}), b"raw", {1, 2}, {(1, 2): 3}, {1: "a", "1": "b"}, 10**5000, np.array(["2020"], "M8[ns]")],
    ids=lambda value: type(value).__name__,
)
def test_any_other_value_is_an_error_that_names_its_field_and_the_run_goes_on(local, value):
    with local.start_run(agent="a") as run:
        with refused("UNSUPPORTED_VALUE", "['state']['tables'][1]"), run.turn([]) as turn:
            turn.state["tables"] = [None, value]
        del run.state["tables"]
        chat_turn(run, [])
    assert (local.get_run(run.id).status, local.read_attempts(run.id, 0)[0].error["type"]) == ("completed", "Invalid")


def test_arrays_with_the_same_bytes_are_told_apart(local):
    messages = [{"value": None}]
    with local.start_run(agent="a") as run:
        for value in (np.zeros(2, int), np.zeros(2, float), np.zeros((1, 2), int)):
            messages[0]["value"] = value
            with run.turn(messages):
                pass
    assert [repr(local.read_turn(run.id, turn).model_input[0]["value"]) for turn in range(3)] == [
        "[0, 0]",
        "[0.0, 0.0]",
        "[[0, 0]]",
    ]


def test_a_value_that_holds_itself_is_refused(local):
    loop = {"rows": list(range(2000))}
    loop["self"] = loop
    with local.start_run(agent="a") as run, refused("LIMIT_EXCEEDED"), run.turn([]) as turn:
        turn.state["loop"] = loop


def test_a_reference_in_a_payload_becomes_a_dependency(project):
    image = project.put(os.urandom(99))
    assert recorded(project, {"image": [image]}) == [{"image": [image]}] * 4
    with project.start_run(agent="a") as run, run.turn([{"image": image}]) as turn:
        pass
    assert image in closures.validate(project.backend, turn.step)


text = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\ud800"), max_size=5)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | text
    | st.builds(str.__mul__, text, st.sampled_from([100, 2000]))
)
containers = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4), max_leaves=8
)
wide = st.builds(list.__mul__, st.lists(scalars, max_size=4), st.just(90))


@settings(max_examples=60)
@given(
    st.lists(containers | wide | wide.map(lambda items: {str(key): item for key, item in enumerate(items)}), max_size=4)
)
def test_any_series_of_values_reads_back(values):
    writer = PayloadWriter((store := Memory()).add)
    for value in values:
        for slot in (writer.put(value), writer.track(value, "field")):
            assert repr(PayloadReader(store).load(slot)) == repr(value)


@pytest.mark.parametrize("length", [1, 2, 7, 60, 500, 5_000])
@pytest.mark.parametrize("without_last", [0, 1, 2, 40])
def test_a_stored_list_goes_on_as_if_it_had_never_stopped_from_few_of_its_nodes(length, without_last):
    writer = PayloadWriter((store := Memory()).add)
    slots = [writer.put(f"{length} {n} " * (100 if n % 5 else 1)) for n in range(length + 30)]
    root, end = Sequence(store.add).extend(slots[:length]).root(), max(length - without_last, 0)
    read, fetch = [], store.fetch
    store.fetch = lambda refs: read.extend(refs) or fetch(refs)

    sequence, last = reopened(store, store.add, root, without_last=without_last)
    assert (last, sequence.length()) == (slots[end:length], end)
    assert sequence.extend(slots[length:]).root() == Sequence(store.add).extend(slots[:end] + slots[length:]).root()
    assert len(read) < 60


@pytest.mark.parametrize("seed", range(20))
def test_a_list_that_a_client_split_in_any_other_way_goes_on_in_order(seed):
    generator, store, numbers = random.Random(seed), Memory(), itertools.count()

    def node(depth):
        kinds = [depth and generator.random() < 0.6 for _ in range(generator.randrange(6))]
        parts = [node(depth - 1) if is_node else str(next(numbers)) for is_node in kinds]
        store.add(record := records.encode("PayloadList", {"items": parts}))
        return span_of(record.ref, parts)

    sequence, last = reopened(store, store.add, node(4).span, without_last=2)
    root = sequence.extend([*last, str(end := next(numbers))]).root()
    assert PayloadReader(store).load(root) == list(range(end + 1))


@pytest.mark.parametrize("seed", range(10))
def test_a_list_reads_back_after_any_series_of_edits_in_place(seed):
    generator, items = random.Random(seed), []
    writer = PayloadWriter((store := Memory()).add)

    def item():
        return {"n": generator.choice([1, 1.0, True]), "parts": [{"a": None, "b": None}]}

    def reorder(mapping):
        mapping[key] = mapping.pop(key := next(iter(mapping)))

    edits = [
        lambda at: items.append(item()),
        lambda at: items.extend(item() for _ in range(generator.randrange(100))),
        lambda at: items.insert(at, item()),
        items.pop,
        lambda at: items.__delitem__(slice(at + 1, None)),
        lambda at: items[at].update(item()),
        lambda at: items[at].update(n=generator.choice([1, 1.0, True])),
        lambda at: items[at]["parts"].append({}),
        lambda at: reorder(items[at]["parts"][0]),
    ]
    for _ in range(80):
        items.append(item())
        generator.choice(edits)(generator.randrange(len(items)))
        tracked = writer.track_list(items, "field")
        reader = PayloadReader(store)
        assert repr(reader.load(tracked.root)) == repr(reader.load_many(tracked.slots)) == repr(items)


@pytest.mark.parametrize(
    "edit", [lambda items: items.append("new"), lambda items: items.pop(0), lambda items: items.insert(2000, "new")]
)
def test_an_edit_anywhere_in_a_long_list_writes_little(edit):
    generator = random.Random(1)
    items = [generator.randbytes(150).hex() for _ in range(4000)]
    writer = PayloadWriter((store := Memory()).add)
    writer.track(items, "field")
    before = len(store)
    edit(items)
    slot = writer.track(items, "field")
    assert len(store) - before < 20
    assert slot == PayloadWriter(Memory().add).track(items, "field")


def test_twice_the_turns_cost_twice_the_bytes_and_an_image_is_stored_once(local, scale):
    generator, turns = random.Random(2), scale(60, 250)
    image = generator.randbytes(500_000).hex()
    messages, totals = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}}]}], []
    with local.start_run(agent="a") as run:
        for _ in range(2):
            for _ in range(turns):
                chat_turn(run, messages, generator.randbytes(512).hex(), generator.randbytes(512).hex())
            totals.append(sum(stored_files(local.data_dir).values()) - len(image))
    assert 1.8 < totals[1] / totals[0] < 2.3
    assert sum(image[:99].encode() in path.read_bytes() for path in stored_files(local.data_dir)) == 1


def test_a_large_result_is_stored_once_though_the_next_request_repeats_it(local):
    with local.start_run(agent="a") as run:
        chat_turn(run, messages := [], result=os.urandom(100_000).hex())
        chat_turn(run, messages)
    assert sum(stored_files(local.data_dir).values()) < 300_000


def test_a_turn_sends_only_the_changed_file_and_the_trees_above_it(project, work, scale, monkeypatch):
    write_files(work, {f"{number % 10}/{number}": os.urandom(9) for number in range(scale(200, 1000))})
    sent, call = [], project.backend.call
    with project.start_run(agent="a", workspace=work) as run:
        monkeypatch.setattr(
            project.backend, "call", lambda operation, blobs=(): sent.extend(blobs) or call(operation, blobs)
        )
        for number in range(scale(10, 100)):
            sent.clear()
            with run.turn([]):
                write_files(work, {f"{number % 10}/{number}": os.urandom(9)})
            assert sum(blob.ref.pool == "data" for blob in sent) == 1
            assert sum(getattr(blob, "kind", "") == "WorkspaceTree" for blob in sent) == 2


def test_credentials_are_masked_before_hashing(project, store_dir, monkeypatch):
    header, digest = "header-" + os.urandom(12).hex(), "ab" * 32
    for name, value in {
        "OPENAI_API_KEY": KEY,
        "MAX_TOKENS": "100",
        "KEY_FILE": "/etc/ssl/private/key.pem",
        "MONKEY": digest,
    }.items():
        monkeypatch.setenv(name, value)
    harmless = f"token budget 100, /etc/ssl/private/key.pem, {digest}"
    request = {
        "messages": [{"authorization": "IRB 17"}],
        "api_key": "short",
        "extra_headers": {"Authorization": f"Bearer {header}"},
    }
    with pytest.raises(RuntimeError), project.start_run(agent="a", behavior={"client": {"api_key": header}}) as run:  # noqa: PT012
        with run.turn(request) as turn:
            turn.model_result(f"I found {KEY}")
            turn.tool_result({"id": "1", "name": "env", "args": {KEY: header}}, f"OPENAI_API_KEY={KEY}\n{harmless}")
            turn.state["seen"] = [{KEY: "x" * 5000}]
        with run.turn([]):
            raise RuntimeError(f"401 for {KEY}")

    past = project.read_turn(run.id, 0)
    assert past.tool_results[0].content == f"OPENAI_API_KEY=[REDACTED:OPENAI_API_KEY]\n{harmless}"
    assert past.model_input == {
        **request,
        "api_key": "[REDACTED:api_key]",
        "extra_headers": {"Authorization": "[REDACTED:Authorization]"},
    }
    assert past.fidelity[-1].fidelity == "redacted"
    assert request["api_key"] == "short"
    stored = b"".join(path.read_bytes() for path in stored_files(store_dir) if path.stat().st_size < 99_999)
    assert KEY.encode() not in stored
    assert header.encode() not in stored
    assert KEY not in project.get_run(run.id).error


def test_our_own_token_is_masked(server, project_name):
    token = server.token(project_name)
    assert recorded(sd.connect(server.url, token=token), token) == ["[REDACTED:SCIENCEDISCOVERY_TOKEN]"] * 4


def test_a_turn_without_secrets_is_not_labelled_and_files_are_never_altered(local, work, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with local.start_run(agent="a", workspace=write_files(work, {".env": KEY})) as run:
        chat_turn(run, [])
    assert "redacted" not in [note.fidelity for note in local.read_turn(run.id, 0).fidelity]
    local.restore(run.id, tmp_path / "back")
    assert (tmp_path / "back/.env").read_text() == KEY
