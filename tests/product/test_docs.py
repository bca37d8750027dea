"""The samples in the documentation run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.harness import ROOT, Server, environment
from tests.support.helpers import chat_turn, shared

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"^(<!-- not run: .+ -->\n)?```(python|sh|bash|shell|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# As a reader follows a page: from the top, with one Python session and one folder.
READER = """
import json, subprocess, sys
session = {"__name__": "__main__"}
for language, code in json.loads(sys.argv[1]):
    if language == "python":
        exec(code, session)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""


def samples_of(page):
    return [(language, code) for exempt, language, code in SAMPLE.findall(page.read_text()) if not exempt]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", list(filter(samples_of, PAGES)), ids=lambda page: page.name)
def test_every_sample_runs_and_prints_what_it_says(page, local, work):
    samples = samples_of(page)
    code = "".join(code for _language, code in samples)
    with local.start_run("analyst", run_id="RUN") as run:
        chat_turn(run, messages := [{"role": "user", "content": "Hello."}])
    (work / "rollouts.jsonl").write_text(json.dumps({"messages": messages}))
    if "sciencediscovery adopt" in code:
        with tarfile.open(shared("vectors/store-small.tar.gz")) as archive:
            archive.extractall(work / "unpacked", filter="data")
        next(work.glob("unpacked/**/versioning")).parent.rename(work / "original")
    with ExitStack() as stack:
        variables = environment(data_dir=local.data_dir)
        if "$SCIENCEDISCOVERY_URL" in code:
            server = stack.enter_context(Server(local.data_dir))
            variables = environment(url=server.url, token=server.token(role="writer"))
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
        command = [sys.executable, "-c", READER, json.dumps(samples)]
        done = subprocess.run(command, env=variables, cwd=work, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for promised in re.findall(r"^print\(.*\)  # (.+)", code, re.MULTILINE):
        assert promised in done.stdout.splitlines()


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_source_file_that_is_named_exists():
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.(?:py|html))`", prose_of(page))}
    assert named
    assert [name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "sciencediscovery"))] == []
