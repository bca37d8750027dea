"""Declare, look-up and a page of the list, in a project of 100 versions and in one of 100,000."""

import itertools
from functools import partial

import sciencediscovery as sd
from benchmarks.measure import interleaved, print_table, scratch
from sciencediscovery.protocol.artifacts import ListArtifacts, ListVersions
from tests.support.harness import Server

SIZES = (100, 100_000)


def fill(project, count):
    """Half of the versions are of one artifact, and half have an artifact each.

    They are copies of one declared row, under new ids, and share its record: declaring each would take half an hour.
    """
    first = project.artifacts.declare("deep.md", content="seed")

    def copy():
        from artifacts.models import Artifact, Use, Version

        seed = Version.objects.get()
        deep = seed.artifact
        same = {name: getattr(deep, name) for name in ("project", "kind", "created_at", "updated_at")}
        wide = Artifact.objects.bulk_create(
            Artifact(uid=f"a{n}", name=f"wide-{n}.md", current_version=1, **same) for n in range(count // 2)
        )
        places = [(deep, n) for n in range(2, count // 2 + 1)] + [(artifact, 1) for artifact in wide]
        same = {
            name: getattr(seed, name) for name in ("project", "content", "record", "holding", "value", "created_at")
        }
        rows = Version.objects.bulk_create(
            Version(artifact=artifact, number=number, uid=f"v{n}", **same)
            for n, (artifact, number) in enumerate(places)
        )
        Use.objects.bulk_create(Use(used=first.version_id, version=row) for row in rows)
        Artifact.objects.filter(pk=deep.pk).update(current_version=count // 2)

    project.backend.store.run(copy)


def main():
    serial = itertools.count()
    works = {
        "look up by name": lambda project: project.artifacts.get("deep.md", 25),
        "look up by id": lambda project: project.artifacts.get("v50"),
        "a page of 50 artifacts": lambda project: project.backend.call(ListArtifacts(limit=50)),
        "a page of 50 versions": lambda project: project.backend.call(ListVersions("deep.md", limit=50)),
        "declare": lambda project: project.artifacts.declare(
            "deep.md", content=(text := str(next(serial))), publication_id=text, inputs=["v50"]
        ),
    }
    rows = []
    with scratch() as folder:
        embedded = [sd.connect(folder / str(size)) for size in SIZES]
        for project, size in zip(embedded, SIZES, strict=True):
            fill(project, size)
        with Server(embedded[0].data_dir) as small, Server(embedded[1].data_dir) as large:
            for interface, projects in (("embedded", embedded), ("REST", [small.connect(), large.connect()])):
                for name, work in works.items():
                    few, many = interleaved([partial(work, project) for project in projects], 21)
                    rows.append([name, interface, few * 1000, many * 1000, many / few])
    print_table(["Operation", "Interface", *(f"{size:,} versions, ms" for size in SIZES), "Ratio"], rows)


if __name__ == "__main__":
    main()
