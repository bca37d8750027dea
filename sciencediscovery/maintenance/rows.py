"""The catalog's rows, as far as verifying and deleting need them."""

from django.db.models import Q

from artifacts.models import Artifact, AuditRecord, Version
from cas.errors import NotFound
from cas.models import Project


def get_artifact(project: Project, artifact: str) -> Artifact:
    if found := Artifact.objects.filter(Q(uid=artifact) | Q(name=artifact), project=project).first():
        return found
    raise NotFound("ARTIFACT_NOT_FOUND", f"This project has no artifact {artifact!r}.")


def delete_artifact(project: Project, artifact: str) -> int:
    return get_artifact(project, artifact).delete()[1].get(Version._meta.label, 0)


def delete_session(project: Project, session: str) -> int:
    found = AuditRecord.objects.filter(project=project, session=session).exclude(session="")
    return found.delete()[1].get(AuditRecord._meta.label, 0)
