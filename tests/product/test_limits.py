"""The table in docs/limits.md is true, and input far past a limit is refused by a process with little memory."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from cas import limits
from tests.support.harness import ROOT, environment
from tests.support.helpers import cut_off

_UNITS = {"": 1, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


def limits_in_the_code():
    from cas.models import Project
    from cas.s3 import bucket
    from sciencediscovery.exchange.oci import layers, layout
    from sciencediscovery.protocol.inspection import QUERY_CHARACTERS
    from versioning import refnames
    from versioning.diffs import lists
    from versioning.payloads import reopening
    from versioning.records import descriptors

    return {
        "JSON body": limits.JSON_BODY_BYTES,
        "Bytes in the first line of a request": limits.URL_BYTES,
        "Objects in a batch": limits.BATCH_OBJECTS,
        "Records in a batch": limits.BATCH_RECORD_BYTES,
        "Objects in one repair request": limits.REPAIR_OBJECTS,
        "Seconds for a request's headers to arrive": limits.HEADER_SECONDS,
        "Seconds that an upload or download may stall": limits.STALL_SECONDS,
        "Bytes that it must move in that time": limits.STALL_BYTES,
        "Items on a page of a list": limits.PAGE_ITEMS,
        "One object in an S3 bucket": bucket.LARGEST_OBJECT,
        "One record": limits.RECORD_BYTES,
        "Nesting of a record or payload": limits.NESTING,
        "One value": limits.VALUE_MEMORY,
        "One record when read": limits.RECORD_MEMORY,
        "The values on a turn's page": limits.PAGE_MEMORY,
        "A request that need not wait for others": limits.SMALL_MEMORY,
        "Seconds that a larger request waits for its turn": limits.BUSY_SECONDS,
        "Records of the folders that a turn changes": limits.COMPARED_TREE_BYTES,
        "Parts of the lists in one comparison": lists._MOST_PARTS,
        "Parts at the edges of a stored list": reopening._MOST_OPENED,
        "Files": limits.TREE_ENTRIES,
        "Depth of folders": limits.TREE_DEPTH,
        "Characters in the name of a run": limits.NAME_CHARACTERS,
        "Characters in a project's name": Project._meta.get_field("name").max_length,
        "Characters in a ref's name": refnames._LONGEST,
        "Characters in a media type": limits.MEDIA_TYPE_CHARACTERS,
        "Characters in a target or cursor": limits.LINE_CHARACTERS,
        "Characters in a rationale": limits.TEXT_CHARACTERS,
        "Characters in a search": QUERY_CHARACTERS,
        "Bytes in a name or logical path": descriptors.PATH_BYTES,
        "Characters in a description": get_args(descriptors.Prose)[1].max_length,
        "Inputs of a version": descriptors.INPUTS,
        "References of a version": descriptors.CHIPS,
        "Artifacts declared in one request": limits.BATCH_ARTIFACTS,
        "Versions in a bundle": descriptors.BUNDLE_VERSIONS,
        "Transcript file": limits.TRANSCRIPT_BYTES,
        "Depth of subagents": limits.SUBAGENT_DEPTH,
        "OCI layout": layers.EXPORT_BYTES,
        "Objects in an OCI layout": layers.EXPORT_OBJECTS,
        "Files in the archive of an OCI layout": layout._MEMBERS,
        "OCI index": layout._DOCUMENT_BYTES,
        "Failed logins with one name from one address": limits.FAILED_LOGINS,
        "Minutes until that name may try again from there": limits.LOCKOUT_MINUTES,
    }


def test_the_table_has_the_numbers_of_the_code():
    rows = re.findall(r"\| ([^|,]+)[^|]* \| ([\d,]+) ?(\w*) \|\n", (ROOT / "docs/limits.md").read_text())
    stated = {what: int(number.replace(",", "")) * _UNITS[unit] for what, number, unit in rows}
    assert stated == limits_in_the_code()


def test_no_limit_that_the_code_checks_is_left_out_of_the_table():
    packages = ("cas", "versioning", "artifacts", "sciencediscovery")
    code = "".join(path.read_text() for name in packages for path in (ROOT / name).rglob("*.py"))
    checked = set(re.findall(r"limits\.check\([^\n]*, (?:\w+\.)?(\w+), f?\"", code))
    listed = Path(__file__).read_text()
    assert len(checked) > 10
    assert [name for name in {*checked, *filter(str.isupper, vars(limits))} - {"MIB"} if name not in listed] == []


def test_each_excess_is_refused_in_little_memory_and_time(data_dir, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.excesses", tmp_path],
        env=environment(data_dir=data_dir),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    refusals = dict(map(json.loads, done.stdout.splitlines()))
    assert len(refusals) > 15
    assert {
        name: text for name, text in refusals.items() if not re.search("limit|<=|at most|1 to|more than", text)
    } == {}


def test_a_server_refuses_what_is_too_large_without_waiting_for_it(http):
    from cas import framing
    from cas.references import RECORD

    digest, huge = "sha256:" + "0" * 64, {"Content-Length": 1 << 41}
    batch = huge | {"Content-Type": framing.MEDIA_TYPE}
    frame = f"{{}}\nagent-state {digest} {limits.RECORD_BYTES + 1} {RECORD}\n".encode()
    for method, route, headers, start in [
        ("POST", "transcripts", huge, b""),
        ("POST", "imports/oci", huge, b""),
        ("PUT", f"blobs/agent-state/{digest}", huge | {"Content-Type": RECORD}, b""),
        ("POST", "batch/upload", batch, frame + b"x" * (1 << 20)),
        ("POST", "batch/upload", batch, b"{}\n" + b"x" * (1 << 20)),
    ]:
        assert re.search("413.*LIMIT_EXCEEDED", cut_off(http, method, route, headers, [start]), re.DOTALL), route


@pytest.mark.parametrize("depth", [limits.NESTING + 2, 900, 100_000])
def test_deep_nesting_is_refused_over_http(http, depth):
    deep = "[" * depth + "]" * depth
    for route, body in {
        "runs": '{"agent": "a", "behavior": %s}',
        "records": '{"kind": "K", "value": %s}',
        "audit-records": '{"kind": "web-search", "fields": {"query": "q", "snapshot": %s}}',
        "transcripts": '[{"role": "user", "content": "a"}, {"role": "assistant", "content": %s}]',
    }.items():
        response = http.post(route, content=body % deep)
        assert (response.status_code, response.json()["code"]) == (413, "LIMIT_EXCEEDED"), route
