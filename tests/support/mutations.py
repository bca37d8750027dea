"""Records with correct hashes but the wrong shape, such as a client with a bug would commit."""

import copy
import json
from contextlib import suppress

import sciencediscovery as sd
from cas.blobs import Blob
from cas.references import as_ref
from sciencediscovery.protocol import runs as ops
from sciencediscovery.protocol.objects import Upload
from tests.support.helpers import chat_turn, write_files
from versioning import records
from versioning.records import closures

RUN = "run"
ABSENT = object()
_ODD = [None, True, -1, 0, 1.5, 2**53 - 1, "", "x", "\0", "a/b", "x" * 300, [], {}, [None], [[]], [{}], {"a": None}]
PAYLOADS = [
    *_ODD,
    "\ud800",
    float("nan"),
    10**400,
    {"role": [], "content": [{"type": [], "text": 1}], "tool_calls": [1, {"function": []}]},
    {"messages": [1, None, {"role": "tool", "content": {}}], "tools": 1, "choices": [{"message": 1}]},
    {"state": 1, "toolState": {"visible": 1, "revealed": [[]]}},
    {"artifacts": [{"action": "materialized"}], "children": 1, "permissions": 1, "environments": 1},
    {"id": [], "name": {}, "args": 1},
]
# A slot holds a payload as its JSON text.
ODD_VALUES = [
    ABSENT,
    *_ODD,
    *map(json.dumps, PAYLOADS),
    *("[" * depth + "]" * depth for depth in (450, 900)),
    "[" * 5000,
]


def places(value, path=()):
    """The path to each part of a JSON value. It skips the fields of references, and list items after the third."""
    yield path
    if isinstance(value, dict) and "pool" not in value:
        for key, item in value.items():
            yield from places(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value[:3]):
            yield from places(item, (*path, index))


def changed(value, path, new):
    """A copy of `value` with `new` at `path`. `ABSENT` removes what is there."""
    if not path:
        return None if new is ABSENT else new
    inner = result = copy.deepcopy(value)
    for key in path[:-1]:
        inner = inner[key]
    if new is ABSENT:
        del inner[path[-1]]
    else:
        inner[path[-1]] = new
    return result


class Original:
    """The objects of a valid run, which has files, split payloads, a failed attempt and two turns."""

    def __init__(self, project, work):
        write_files(work, {"data.csv": "a,b\n1,2\n", "src/a.py": "pass\n"})
        (work / "link").symlink_to("data.csv")
        messages = [{"role": "user", "content": f"{number} " * 900} for number in range(6)]
        with project.start_run("a", run_id=RUN, workspace=work, behavior={"model": "m"}) as run:
            with suppress(KeyError), run.turn(messages) as turn:
                turn.model_result("first try")
                raise KeyError
            chat_turn(run, messages, result="r" * 5000)
            write_files(work, {"data.csv": "a,b\n3,4\n"})
            chat_turn(run, messages, result={"rows": [1]})
        refs = project.refs()
        self.start, self.failure = refs[f"trajectories/{RUN}/start"], refs[f"failures/{RUN}/0"]
        self.attempts = project.ref_history(f"attempts/{RUN}/0")
        self.steps = [turn.step for turn in project.log(RUN)]
        found = closures.walk(project.backend, [*self.steps[::-1], self.start, self.failure, *self.attempts])
        self.blobs = {blob.ref: blob if blob.ref.is_record else Blob(blob.ref, blob.read()) for blob in found}
        held = [blob for blob in self.blobs.values() if blob.ref.is_record]
        self.places = [(record.ref, path) for record in held for path in places(record.value)]
        one_of_each = {getattr(blob, "kind", ref.media_type): ref.to_json() for ref, blob in self.blobs.items()}
        self.values = [*ODD_VALUES, *one_of_each.values(), *({"span": ref} for ref in one_of_each.values())]

    def place(self, kind, *path):
        """A place for `commit`: `path` in the record of that kind that is nearest to the last step."""
        found = [ref for ref, there in self.places if self.blobs[ref].kind == kind and there == path]
        return next(ref for ref in found if self.blobs[ref].value.get("phase") != "before"), path

    def commit(self, project, place, new):
        """Send the run with one value changed and correct hashes. Returns the changed record's ref, and the errors."""
        (target, path), sent, new_refs = place, {}, {}

        def rewritten(value):
            if isinstance(value, list):
                return list(map(rewritten, value))
            if not isinstance(value, dict):
                return value
            if "pool" in value and "digest" in value:
                return rehashed(as_ref(value)).to_json()
            return {key: rewritten(item) for key, item in value.items()}

        def send_unchanged(ref):
            for dependency in self.blobs[ref].dependencies:
                if dependency not in sent:
                    send_unchanged(dependency)
            sent[ref] = self.blobs[ref]

        def rehashed(ref):
            if ref not in new_refs:
                blob = self.blobs[ref]
                if ref.is_record:
                    value = rewritten(blob.value)
                    blob = records.encode(blob.kind, changed(value, path, new) if ref == target else value)
                    for dependency in blob.dependencies:
                        if dependency not in sent:
                            send_unchanged(dependency)
                sent[blob.ref], new_refs[ref] = blob, blob.ref
            return new_refs[ref]

        commits = [
            ops.CommitStart(rehashed(self.start)),
            *(ops.CommitAttempt(RUN, 0, rehashed(ref)) for ref in self.attempts),
            ops.CommitFailure(RUN, 0, rehashed(self.failure)),
            *(ops.CommitStep(RUN, 0, rehashed(ref)) for ref in self.steps),
        ]
        objects, refusals = [Blob(blob.ref, blob.read()) for blob in sent.values()], []
        for operation in [Upload(), *commits]:
            try:
                project.backend.call(operation, objects if isinstance(operation, Upload) else ())
            except sd.Error as error:
                refusals.append(error)
        return new_refs[target], refusals
