"""Whose jobs, reports and sizes a caller may see: an operator all, and a maintainer those of their own projects."""

from django.db.models import Exists, OuterRef, QuerySet

from cas.errors import Forbidden
from cas.models import Job, OperatorLogEntry, Project
from sciencediscovery.access.rights import Rights
from sciencediscovery.protocol import Role

# The projects that a caller looks after, or None for the whole store.
Scope = QuerySet[Project] | None


def of(caller: Rights) -> Scope:
    """Raises `Forbidden` if the caller is neither an operator nor a maintainer."""
    if caller.is_operator:
        return None
    if caller.own_project:
        caller.require(Role.MAINTAINER)
        return Project.objects.filter(pk=caller.own_project.pk)
    projects = Project.objects.filter(membership__user__username=caller.name, membership__role=Role.MAINTAINER)
    if not projects.exists():
        raise Forbidden("ROLE_REQUIRED", "This needs the maintainer role, or an operator.", role=Role.MAINTAINER)
    return projects


def projects(scope: Scope) -> QuerySet[Project]:
    return (Project.objects.all() if scope is None else scope).order_by("name")


def jobs(scope: Scope) -> QuerySet[Job]:
    found = Job.objects.select_related("project")
    return found if scope is None else found.filter(project__in=scope)


def log_entries(scope: Scope) -> QuerySet[OperatorLogEntry]:
    if scope is None:
        return OperatorLogEntry.objects.all()
    # An entry older than the project belongs to a deleted project that had the same name.
    return OperatorLogEntry.objects.filter(
        Exists(scope.filter(name=OuterRef("project_name"), created_at__lt=OuterRef("created_at")))
    )
