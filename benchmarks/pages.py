"""Every page with the demo, against the same page with 10,000 runs, a 2,000-turn run and a 20,000-file tree.

The long run and the trees are really recorded. The 10,000 runs are copies of one run's row, with its refs and score.
"""

import os
from functools import partial

from benchmarks.measure import interleaved, print_table, scratch

RUNS, TURNS, FILES, ROUNDS = 10_000, 2_000, 20_000, 15


def record_long(project, folder):
    from tests.support.helpers import chat_turn, write_files

    messages = [{"role": "user", "content": "Go on."}]
    with project.start_run("plodder", run_id="long", workspace=write_files(folder, {"analyse.py": ""})) as run:
        for number in range(TURNS):
            if number % 10 == 0:
                write_files(folder, {"analyse.py": f"print({number})\n"})
            chat_turn(run, messages, f"Step {number}. " * 20, result=f"Result {number}\n" * 40)
    with project.fork("long", TURNS - 10, fork_id="long-fork") as fork:
        chat_turn(fork, fork.messages, "Another way.")


def record_wide(project, folder, name, per_folder):
    from tests.support.helpers import write_files

    write_files(folder, {f"d{n // per_folder}/f{n}.txt": str(n % 500) for n in range(FILES)})
    with project.start_run("hoarder", run_id=name, workspace=folder, trust_stat=True) as run:
        for text in ("changed", "changed again"):
            with run.turn("Edit one file.") as turn:
                turn.model_result("Done.")
                write_files(folder, {"d0/f0.txt": text})


def copy_rows(original):
    from versioning.models import Evaluation, LiveRef, Run

    def copy(row, **changes):
        fields = {field.attname: getattr(row, field.attname) for field in row._meta.concrete_fields}
        return type(row)(**fields | {"id": None} | changes)

    runs = Run.objects.bulk_create(
        copy(original, name=f"copy-{n}", agent=f"agent-{n % 20}", input_tokens=n * 7919 % 10_007) for n in range(RUNS)
    )
    score = original.evaluations.first()
    refs = list(LiveRef.objects.filter(name__startswith=f"trajectories/{original.name}/"))
    Evaluation.objects.bulk_create(copy(score, run_id=run.pk, score=run.input_tokens / 1e4) for run in runs)
    LiveRef.objects.bulk_create(
        copy(ref, name=ref.name.replace(original.name, run.name)) for run in runs for ref in refs
    )


def addresses(run, fork, turn, wide, flat, folder, file):
    """For each page, its URL in the connected store."""
    from artifacts.models import AuditRecord, Version
    from sciencediscovery.web.pages.links import to
    from versioning.models import Run

    def at(name, *values, **query):
        return to(name, "default", *values, **query)

    head = Run.objects.get(name=run).head
    return {
        "Home": to("index"),
        "Runs": at("runs"),
        "Runs, filtered, by duration": at("runs", status="completed", sort="-duration"),
        "Runs, by score": at("runs", sort="-score:worst error"),
        "Timeline": at("run", run),
        "Turn, late": at("turn", run, turn),
        "Model input, late": at("input", run, turn),
        "Model input, first page": at("input", run, turn, page=1),
        "Turn that edits the tree": at("turn", *wide),
        "Files": at("files", "{}@{}".format(*wide)),
        "Folder": at("file", "{}@{}".format(*wide), folder),
        "File": at("file", "{}@{}".format(*wide), file),
        "Folder, all files in one": at("file", "{}@{}".format(*flat), folder),
        "Turn that edits that folder": at("turn", *flat),
        "File history": at("file-history", run, "analyse.py"),
        "Record": at("record", head.pool, head.digest),
        "Closure": at("closure", head.pool, head.digest),
        "Refs": at("refs"),
        "Ref history": at("ref", f"trajectories/{run}/head"),
        "Compare": at("compare", a=run, b=fork),
        "Search": at("search", q="nitrate"),
        "Artifacts": at("artifacts"),
        "Artifact": at("artifact", Version.objects.latest("id").uid),
        "Audit records": at("audit-records"),
        "Audit record": at("audit-record", AuditRecord.objects.values_list("uid", flat=True).last()),
        "Jobs": to("cas_job_changelist"),
        "Damage": to("cas_corruptionreport_changelist"),
        "Storage": to("storage"),
        "Audit log": to("cas_operatorlogentry_changelist"),
        "Delete": at("delete", "run", run),
        "Projects": to("cas_project_changelist"),
        "Tokens": to("access_token_changelist", project="default"),
        "Members": to("access_membership_changelist", project="default"),
        "Users": to("auth_user_changelist"),
    }


def build(folder, *, is_large):
    """A new store, and what `addresses` needs to know about it."""
    import sciencediscovery as sd
    from sciencediscovery.demo.__main__ import record
    from versioning.models import Run

    project = sd.connect(folder / "store")
    run, fork = record(project, folder / "demo")
    places = (run, fork, 4, (run, 4), (run, 4), "data", "data/nitrate.csv")
    if is_large:
        record_long(project, folder / "long")
        record_wide(project, folder / "wide", "wide", 200)
        record_wide(project, folder / "flat", "flat", FILES)
        places = ("long", "long-fork", TURNS - 2, ("wide", 0), ("flat", 0), "d0", "d0/f7.txt")
    project.search("nitrate")  # Brings the index up to date.
    if is_large:
        project.backend.store.run(lambda: copy_rows(Run.objects.get(name=run)))
    return project.backend.store, places


def visitor(store, places):
    """A function that gets a page and counts its queries, and the pages' URLs."""
    from tests.support.browsing import logged_in

    with store.connected():
        client, urls = logged_in(), addresses(*places)

    def get(url):
        from django.db import connection

        queries = []

        def note_query(execute, *call):
            queries.append(call)
            return execute(*call)

        with store.connected(), connection.execute_wrapper(note_query):
            assert client.get(url).status_code == 200, url
        return len(queries)

    return get, urls


def compare(stores):
    rows = []
    for name in stores[0][1]:
        visits = [partial(get, urls[name]) for get, urls in stores]
        for visit in visits:
            visit()  # The first visit compiles templates and fills caches.
        queries = [visit() for visit in visits]
        small, large = interleaved(visits, ROUNDS)
        rows.append([name, small * 1000, large * 1000, large / small, *queries])
    print_table(["Page", "Demo, ms", "Large, ms", "Ratio", "Demo, queries", "Large, queries"], rows)


def main():
    import django

    with scratch() as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="sciencediscovery.settings", SCIENCEDISCOVERY_DATA_DIR=str(folder))
        django.setup()
        compare([visitor(*build(folder / size, is_large=size == "large")) for size in ("demo", "large")])
