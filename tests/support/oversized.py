"""Recording payloads that are small in the store and enormous when they are read, as any client could."""

import secrets

import msgspec

from sciencediscovery.protocol.objects import Upload
from versioning import records
from versioning.payloads import writer
from versioning.payloads.values import fingerprint


def repeated(project, item, *times):
    """The slot of nested lists. The innermost has the slot `item` `times[0]` times, and so on outwards."""
    nodes = []
    for count in times:
        nodes.append(records.encode("PayloadList", msgspec.to_builtins({"items": [item] * count})))
        item = nodes[-1].ref
    project.backend.call(Upload(), nodes)
    return item


def stand_in(run, slot):
    """A value that `run` records as `slot`, wherever it is a part of a larger value or a whole one."""
    value = secrets.token_hex(3_000)
    run.recorder.payloads._known[writer._key(fingerprint(value))] = slot
    return value
