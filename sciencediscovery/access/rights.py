"""Who is calling and what they may do, from a token or a logged-in user."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.utils import timezone

from cas.errors import Forbidden, Unauthenticated
from cas.models import Project
from cas.objects import no_project
from cas.references import sha256
from sciencediscovery.access.models import Membership, Token
from sciencediscovery.protocol import Role


@dataclass(frozen=True)
class Rights:
    """What a token or a user may do: a role in one project, and whether they operate the whole store."""

    name: str
    own_project: Project | None
    role: Role | None
    is_operator: bool = False
    token: str = field(default="", repr=False)
    seen_secrets: Sequence[Any] = field(default=(), repr=False)

    @property
    def project(self) -> Project:
        if self.own_project is None:
            raise Forbidden("ROLE_REQUIRED", "This needs a role in a project.")
        return self.own_project

    def has_role(self, role: Role | None) -> bool:
        if role is None:
            return True
        if role is Role.OPERATOR:
            return self.is_operator
        weakest_first = list(Role)
        return self.role is not None and weakest_first.index(self.role) >= weakest_first.index(role)

    def require(self, role: Role | None) -> None:
        if not self.has_role(role):
            raise Forbidden("ROLE_REQUIRED", f"This needs the {role} role.", role=role)


def of_token(secret: str) -> Rights:
    token = Token.objects.select_related("project").filter(secret_hash=sha256(secret)).first()
    if not token:
        raise Unauthenticated("TOKEN_INVALID", "This is not a token of this server.")
    if token.revoked:
        raise Unauthenticated("TOKEN_REVOKED", "This token has been revoked.")
    if token.expires_at and token.expires_at <= timezone.now():
        raise Unauthenticated("TOKEN_EXPIRED", "This token has expired.")
    name = f"token {token.prefix}"
    if token.role == Role.OPERATOR:
        return Rights(name, None, None, is_operator=True, token=secret)
    return Rights(name, token.project, Role(token.role), token=secret, seen_secrets=token.seen_secrets)


def visible_projects(user: User, role: Role | None = None) -> QuerySet[Project]:
    """The user's projects, or only those in which they have exactly `role`. For an admin, every project."""
    if user.is_superuser:
        return Project.objects.all()
    if role:
        return Project.objects.filter(membership__user=user, membership__role=role)
    return Project.objects.filter(membership__user=user)


def of_user(user: User, project_name: str | None = None) -> Rights:
    """A user's rights in a project, or outside any. A project that they cannot see is reported as not existing."""
    is_operator = user.has_perm("access.operate")
    if project_name is None:
        return Rights(user.username, None, None, is_operator)
    project = visible_projects(user).filter(name=project_name).first() if project_name.isprintable() else None
    if not project:
        raise no_project(project_name)
    role = Role.MAINTAINER if user.is_superuser else Role(Membership.objects.get(user=user, project=project).role)
    return Rights(user.username, project, role, is_operator)
