import base64
import hashlib
import json
import random
import re
import zipfile

import pytest

import sciencediscovery as sd
from cas.blobs import CHUNK
from sciencediscovery.exchange.secrets import Scanner
from tests.support.browsing import text_of
from tests.support.harness import Cli
from tests.support.helpers import chat_turn, refused, stored_files, write_files
from versioning.payloads.masking import Masker

# Made-up values, put together here so that no scanner takes this file for a leak.
RANDOM = "q7Zp2LmX9vTb4NcR8sWd1KyH6fGj3AeU5oIx0BnM"
KEY = "sk-" + "proj-" + RANDOM
SHA = hashlib.sha256(b"results").hexdigest()


def found(text):
    content = text.encode() if isinstance(text, str) else text
    return findings_in(content[start : start + CHUNK] for start in range(0, len(content), CHUNK))


def findings_in(chunks):
    scanner = Scanner(Masker(environment=False))
    list(scanner.passing(chunks, "salt", lambda: "here", is_file=True))
    try:
        scanner.finish()
    except sd.Error as error:
        return error.facts["findings"]
    return []


def ids_in(caught):
    return [finding["id"] for finding in caught.value.facts["findings"]]


@pytest.mark.parametrize(
    "text",
    [
        f"OPENAI_API_KEY={KEY}",
        f'export SERVICE_TOKEN="{RANDOM}"\r\n',
        "DB_PASSWORD=correcthorsebatterystaple",
        f"SECRET_KEY = '{SHA}'",
        f"api_key: {RANDOM}",
        f"DB_PASS={RANDOM}",
        f"GH_PAT={RANDOM}",
        f"-{KEY}",
        f"sk-{RANDOM}",
        f"sk-{RANDOM}{RANDOM[:20]}\nsk-{RANDOM[::-1]}{RANDOM[:20]}",
        f'{{"clientSecret": "{RANDOM}"}}',
        f"aws_secret_access_key = /{RANDOM}",
        f"curl -H 'Authorization: Bearer {RANDOM}'",
        f"first line\n{KEY}",
        "AKIA" + "Q7ZP2LMX4VTB4NCR",
        "ghp_" + RANDOM[:36],
        "hf_" + RANDOM[:34],
        "AIza" + RANDOM[:35],
        f"sdt_{SHA[:8]}_{SHA}",
        "-----BEGIN OPENSSH PRIVATE " + f"KEY-----\n{RANDOM}\n",
        f"postgres://lab:{RANDOM[:12]}@db.example/results",
    ],
)
def test_a_secret_is_found_however_it_is_encoded(text):
    inside_json = json.dumps({"content": f"output:\n{text}"})
    for form in (text, inside_json, json.dumps(inside_json), text.encode("utf-16"), text.encode("utf-8-sig")):
        assert found(form), form
        assert RANDOM[:12] not in str(found(form))


@pytest.mark.parametrize(
    "text",
    [
        f"sha256:{SHA}  {SHA}  results.csv",
        "The token budget: approximately-4000-tokens. MAX_TOKENS=100",
        f'{{"key": "{SHA}", "retryKey": "{SHA}", "cache_key": "{SHA}", "next_page_token": "{RANDOM}"}}',
        f'{{"sample_token": "{SHA[:32]}", "session_key": "mouse-12-day-3-morning"}}',
        "OPENAI_API_KEY=[REDACTED:OPENAI_API_KEY]",
        "OPENAI_API_KEY=your-api-key-goes-here\nHF_TOKEN=${HUGGING_FACE_HUB_TOKEN}",
        "API_KEY = os.environ.get('API_KEY')\npassword = read_password_from_v2(path)\nSECRET = settings.DJANGO_SECRET",
        "SSH_KEY=/home/lab/.ssh/id_ed25519\nTOKENIZER=bert-base-uncased-2024\nKEYBOARD=us-international-2024",
        'LAYER_KEY = "normalised_counts"\n{"token_access_rate": 0.12345678901234567}',
        "INCHI_KEY=BSYNRYMUTXBXSQ-UHFFFAOYSA-N\n>peptide\nAKIAGLEKVLDGSTNPQRWY\n",
        f"task-{RANDOM} risk-assessment-for-the-2024-season sk-learn-style-estimators-in-2024",
        "postgres://lab:${PASSWORD}@db.example/results https://example.org:8443/a@b",
    ],
)
def test_ordinary_scientific_text_is_no_secret(text):
    assert found(text) == found(json.dumps(text)) == []


def test_a_key_is_masked_in_the_request_and_in_output_and_stops_the_export_of_a_file(
    project, store_dir, work, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    innocent = f"{SHA} is within the token budget"
    with project.start_run("a", workspace=work) as run:
        with run.turn({"api_key": KEY, "messages": [{"role": "user", "content": innocent}]}) as turn:
            turn.tool_result({"id": "1", "name": "env", "args": {}}, f"OPENAI_API_KEY={KEY}\n")
        project.evaluate(run.id, "score", 1, evaluator="checker")
        project.export_run(run.id, tmp_path / "clean")
        write_files(work, {"config/.env": f"OPENAI_API_KEY={KEY}\n"})
        chat_turn(run, [])
        (work / "config/.env").unlink()
        chat_turn(run, [])
    assert project.read_turn(run.id, 0).history[0]["content"] == innocent
    assert not [
        path for path in stored_files(store_dir) if "agent-state" in path.parts and KEY.encode() in path.read_bytes()
    ]

    monkeypatch.delenv("OPENAI_API_KEY")
    with refused("SECRETS_FOUND", f"file config/.env in {run.id}@1: a value for OPENAI_API_KEY") as caught:
        project.export_run(run.id, tmp_path / "exports/out")
    assert caught.value.facts["count"] == 1
    assert RANDOM not in f"{caught.value} {caught.value.facts}"
    assert not list((tmp_path / "exports").iterdir())
    assert project.export_run(run.id, tmp_path / "exports/out", allow_secrets=True).runs == [run.id]


def test_a_secret_across_two_chunks_or_known_only_from_the_environment_is_found(local, work, tmp_path, monkeypatch):
    write_files(work, {"big.log": b"\n" * (CHUNK - 10) + KEY.encode(), "notes.txt": RANDOM[::-1]})
    run = local.start_run("a", workspace=work)
    monkeypatch.setenv("LAB_TOKEN", RANDOM[::-1])
    with refused("SECRETS_FOUND") as caught:
        local.export_run(run.id, tmp_path / "out")
    assert sorted(finding["where"].split()[1] for finding in caught.value.facts["findings"]) == ["big.log", "notes.txt"]


def test_the_command_and_plain_http_stop_unless_told_to_go_on(remote, http, server, project_name, work, tmp_path):

    run = remote.start_run("a", workspace=write_files(work, {".env": f"LAB_SECRET={RANDOM}"})).id
    stopped = http.get(f"runs/{run}/oci")
    assert (stopped.status_code, stopped.json()["findings"][0]["where"]) == (409, f"file .env in {run}@0")
    assert http.get(f"runs/{run}/oci?allow_secrets=true").status_code == 200
    cli = Cli(url=server.url, token=server.token(project_name, "reader"))
    assert "file .env" in cli("export", run, tmp_path / "out.tar", status=1).stderr
    cli("export", run, tmp_path / "out.tar", "--allow-secrets")
    assert (tmp_path / "out.tar").is_file()


def test_an_atif_export_stops_too(project, tmp_path):
    with project.start_run("a") as run:
        chat_turn(run, [{"role": "user", "content": "go"}], result=f"$ cat .env\nOPENAI_API_KEY={KEY}")
    with refused("SECRETS_FOUND", "OPENAI_API_KEY"):
        project.export_run(run.id, tmp_path / "run.json", format="atif")
    assert not (tmp_path / "run.json").exists()
    project.export_run(run.id, tmp_path / "run.json", format="atif", allow_secrets=True)
    assert KEY in (tmp_path / "run.json").read_text()


def test_a_prefix_that_occurs_by_chance_in_base64_is_no_key(scale):
    encoded = base64.urlsafe_b64encode(random.Random(1).randbytes(300_000 * scale(10, 100))).decode()
    for prefix in ("-sk-", "_ghp_", "-hf_"):
        middle = len(encoded) // 2 // 76 * 76
        planted = encoded[: middle - 1] + prefix + RANDOM[:34] + "-" + encoded[middle:]
        sample = planted if prefix == "-sk-" else planted[middle - 7_600 : middle + 7_600]
        wrapped = "\n".join(re.findall(".{1,76}", sample))
        assert found(json.dumps({"encrypted_content": sample})) == found(wrapped) == found(json.dumps(wrapped)) == []
    assert len(found(f"{encoded[:400_000]}\n{KEY}\n{encoded[:400_000]}")) == 1


def test_a_finding_has_one_id_wherever_the_chunks_are_cut_and_however_it_is_escaped():
    body = "\n".join([RANDOM + "/+"] * 3)
    for secret in (f"API_KEY={KEY}\n", "-----BEGIN PRIVATE " + f"KEY-----\n{body}\n-----END"):
        expected = found(secret)
        assert len(expected) == 1
        assert found(json.dumps(secret.replace("\n", "\r\n")).replace("/", "\\/")) == expected
        padded = f"{' ' * 50_000}{secret}{' ' * 50_000}".encode()
        for cut in (*range(49_990, 50_150, 13), *range(58_180, 58_350, 13)):
            assert findings_in([padded[:cut], padded[cut:]]) == expected


def test_allowing_one_finding_leaves_the_scan_on_for_the_others(project, work, tmp_path):
    with project.start_run("a", workspace=write_files(work, {"example.env": f"DEMO_KEY={RANDOM}"})) as run:
        chat_turn(run, [], result=f"DEMO_KEY={RANDOM}")
        with refused("SECRETS_FOUND", "file example.env") as first:
            project.export_run(run.id, tmp_path / "out")
        [harmless] = set(ids_in(first))
        for kind in ("oci", "atif"):
            project.export_run(run.id, tmp_path / f"allowed-{kind}", format=kind, allow_findings=[harmless])
        chat_turn(run, [], result=KEY)
    for kind in ("oci", "atif"):
        with refused("SECRETS_FOUND", "an API key") as second:
            project.export_run(run.id, tmp_path / "out", format=kind, allow_findings=[harmless])
        assert harmless not in ids_in(second)

    other = project.start_run("a", workspace=work)
    with refused("SECRETS_FOUND") as elsewhere:
        project.export_run(other.id, tmp_path / "out")
    assert harmless not in ids_in(elsewhere), "An id must not be a plain hash of the secret"


def test_the_command_and_plain_http_allow_findings_by_id(remote, http, server, project_name, tmp_path):
    with remote.start_run("a") as run:
        chat_turn(run, [], result=f"{KEY} LAB_SECRET={RANDOM[::-1]}")
    for route in (f"runs/{run.id}/oci", f"runs/{run.id}/atif"):
        one, two = sorted({finding["id"] for finding in http.get(route).json()["findings"]})
        assert http.get(route, params={"allow_findings": one}).status_code == 409
        assert http.get(route, params={"allow_findings": f"{one},{two}"}).status_code == 200
    cli = Cli(url=server.url, token=server.token(project_name, "reader"))
    stopped = cli("export", run.id, tmp_path / "out.tar", "--allow-finding", one, status=1).stderr
    assert (one in stopped, two in stopped) == (False, True)
    cli("export", run.id, tmp_path / "out.tar", "--allow-finding", one, "--allow-finding", two)


def test_the_export_button_lists_the_findings_and_allows_those_that_are_ticked(local, visit, work, settings, tmp_path):
    settings.DATA_DIR = tmp_path  # Where a server builds the archive.
    files = {"<b>.env": f"LAB_SECRET={RANDOM}", "notes.txt": KEY}
    run = local.start_run("a", workspace=write_files(work, files)).id
    assert f'href="/admin/p/default/runs/{run}/export/"' in visit(f"runs/{run}/")
    page = visit(f"runs/{run}/export/")
    assert f"file <b>.env in {run}@0: a value for LAB_SECRET" in text_of(page)
    assert RANDOM not in page
    one, two = re.findall(r'type="checkbox" name="allow" value="(\w+)"', page)
    assert f'type="hidden" name="allow" value="{one}"' in visit(f"runs/{run}/export/", allow=one)
    download = visit.client.get(f"/admin/p/default/runs/{run}/export/", {"allow": [one, two]})
    assert download["Content-Type"] == "application/x-tar"
    download.close()


def test_a_bundle_is_scanned_like_a_run(local, cli, work, tmp_path):
    write_files(work, {"fit.py": f'client = Client("{KEY}")', "fit.csv": "1"})
    script = local.artifacts.declare("fit.py", workspace=work)
    local.artifacts.declare("fit.csv", workspace=work, inputs=[script], description=f"DB_PASS={RANDOM[::-1]}")
    bundle = tmp_path / "out/fit.zip"
    with refused("SECRETS_FOUND", "artifact fit.py v1: an API key") as caught:
        local.export_bundle("fit.csv", bundle, with_inputs=True)
    assert "the description of fit.csv v1: a value for DB_PASS" in caught.value.message
    assert not list(bundle.parent.iterdir())

    one, two = ids_in(caught)
    command = ("bundle", "export", "fit.csv", bundle, "--with-inputs")
    assert two in cli(*command, "--allow-finding", one, status=1).stderr
    cli(*command, "--allow-finding", one, "--allow-finding", two)
    cli(*command, "--allow-secrets")
    assert KEY.encode() in zipfile.ZipFile(bundle).read("files/v1/fit.py")
