"""Hits that need no index of text: runs by id, artifacts by name, and objects by the start of a digest."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from django.db.models import Min, Q, QuerySet

from artifacts.models import Artifact, Version
from cas import holdings
from cas.batching import batches
from cas.models import Holding, Object, Project
from cas.objects import ProjectObjects
from cas.references import Ref
from sciencediscovery.protocol.inspection import Hit, HitKind
from sciencediscovery.search import fulltext, passages
from sciencediscovery.search.indexing import UNREADABLE
from sciencediscovery.search.models import Occurrence, Text
from sciencediscovery.search.words import folded, has_terms
from versioning import records
from versioning.conversations import dialects
from versioning.models import Run, Turn

_DIGEST = re.compile(r"sha256:([0-9a-f]{4,64})|([0-9a-f]{6,64})")

# Where an object appears: a label for the hit, and a run and turn if it is in one.
_Appearance = tuple[str, str | None, int | None]


def hits(projects: Sequence[Project], terms: list[str], kinds: list[HitKind]) -> Iterator[Hit]:
    if "digest" in kinds and len(terms) == 1 and (digits := _DIGEST.fullmatch(terms[0])):
        yield from _objects(projects, f"sha256:{digits[1] or digits[2]}")
    if "artifact" in kinds:
        yield from _artifacts(projects, terms)
    if "run" in kinds:
        yield from _runs(projects, terms)


def first_appearances(occurrences: QuerySet[Occurrence]) -> dict[int, list[tuple[str, int]]]:
    """For each text, the runs that have it, oldest first, with the first turn of each that does."""
    found = defaultdict(list)
    rows = occurrences.values_list("text", "turn__run", "turn__run__name").annotate(first=Min("turn__turn"))
    for text_id, _pk, run, turn in rows.order_by("turn__run"):
        found[text_id].append((run, turn))
    return found


def _may_contain(field: str, terms: list[str]) -> Q:
    """A first filter, on the ASCII terms only: the databases ignore the case of other letters differently."""
    return Q(*(Q(**{f"{field}__icontains": term}) for term in terms if term.isascii()))


def _runs(projects: Sequence[Project], terms: list[str]) -> Iterator[Hit]:
    """Runs whose id starts with the term. That needs four characters, or short words would match random ids."""
    if len(terms) > 1:
        return
    rows = Run.objects.filter(_may_contain("name", terms), project__in=projects).order_by("-id")
    for project, name, agent in rows.values_list("project__name", "name", "agent").iterator():
        if len(terms[0]) >= min(len(name), 4) and folded(name).startswith(terms[0]):
            yield Hit("run", project, name, None, agent, name)


def _artifacts(projects: Sequence[Project], terms: list[str]) -> Iterator[Hit]:
    rows = Artifact.objects.filter(_may_contain("name", terms), project__in=projects).order_by("-id")
    named = [pk for pk, name in rows.values_list("id", "name").iterator() if has_terms(name, terms)]
    for batch in batches(named, 500):
        versions = Version.objects.filter(artifact__in=batch, number=1).order_by("-artifact")
        for project, run, turn, kind, name, uid in versions.values_list(
            "project__name", "run__name", "turn", "artifact__kind", "artifact__name", "uid"
        ):
            yield Hit("artifact", project, run, turn if run else None, kind, name, version_id=uid)


def _objects(projects: Sequence[Project], prefix: str) -> Iterator[Hit]:
    candidates = Object.objects.filter(digest__gte=prefix, digest__lt=prefix + "g")
    held = Holding.objects.filter(object__in=candidates, project__in=projects).select_related("object", "project")
    for holding in held.order_by("object__digest", "id"):
        project, ref = holding.project, holdings.ref_of(holding)
        if ref.is_record:
            places = _turns_of_record(project, ref) or [("record", None, None)]
        else:
            places = _turns_of_file(project, ref) or [("bytes", None, None)]
        for label, run, turn in places:
            yield Hit("digest", project.name, run, turn, label, ref.digest, ref=ref)


def _turns_of_record(project: Project, ref: Ref) -> list[_Appearance]:
    """The first turn of each run whose step or workspace is this record, labelled with the record's kind."""
    try:
        record = records.read(ProjectObjects(project), ref)
    except UNREADABLE:
        return []
    label, number = record.kind[:80], dialects.mapping(record.value).get("turn")
    turns = Turn.objects.filter(run__project=project)
    if record.kind == "WorkspaceTree":
        turns = turns.filter(workspace=ref)
    elif record.kind == "TrajectoryStep" and type(number) is int and 0 <= number < 2**31:
        turns = turns.filter(turn=number, step=ref)
    else:
        turns = turns.none()
    found = turns.values_list("run", "run__name").annotate(first=Min("turn")).order_by("run")
    return [(label, run, turn) for _pk, run, turn in found] or [(label, None, None)]


def _turns_of_file(project: Project, ref: Ref) -> list[_Appearance]:
    """The turn of each run that first had these bytes in a file, and that file's path."""
    if ref.pool != "data":
        return []
    digits = ref.hex[: passages.DIGEST_DIGITS]
    word = passages.digest_word(digits)
    newest_first = fulltext.candidates([project.pk], ["path"], [word], [], up_to=fulltext.LAST_TEXT, limit=2**31)
    by_run: dict[str, _Appearance] = {}
    for text_id in reversed(newest_first):
        if text := Text.objects.filter(id=text_id).first():  # Its run may just have been deleted.
            files = passages.files_in(passages.unpacked(text.body))
            if (path := next((file.path for file in files if file.digits == digits), None)) is None:
                continue
            for run, turn in first_appearances(Occurrence.objects.filter(text=text))[text_id]:
                by_run.setdefault(run, (path, run, turn))
    return list(by_run.values())
