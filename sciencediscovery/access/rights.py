"""The one place that decides who is calling, and what they may see."""

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.utils import timezone

from cas.errors import Unauthenticated
from cas.models import Project
from cas.objects import no_project
from cas.references import sha256
from sciencediscovery.access.models import Membership, Token
from sciencediscovery.handlers import Caller
from sciencediscovery.operations import Role


def token_caller(secret: str) -> Caller:
    token = Token.objects.select_related("project").filter(secret_hash=sha256(secret)).first()
    if not token:
        raise Unauthenticated("TOKEN_INVALID", "This is not a token of this server.")
    if token.revoked:
        raise Unauthenticated("TOKEN_REVOKED", "This token has been revoked.")
    if token.expires_at and token.expires_at <= timezone.now():
        raise Unauthenticated("TOKEN_EXPIRED", "This token has expired.")
    is_operator = token.role == Role.OPERATOR
    return Caller(
        f"token {token.prefix}", token.project, None if is_operator else Role(token.role), is_operator, secret
    )


def visible_projects(user: User, role: Role | None = None) -> QuerySet[Project]:
    """With `role`, those in which the user has that very role. An admin maintains every project."""
    wanted = {"membership__user": user} | ({"membership__role": role} if role else {})
    return Project.objects.all() if user.is_superuser else Project.objects.filter(**wanted)


def user_caller(user: User, project_name: str | None = None) -> Caller:
    """A person in a project. One that they cannot see does not exist."""
    is_operator = user.has_perm("access.operate")
    if project_name is None:
        return Caller(user.username, None, None, is_operator)
    if not project_name.isprintable() or not (project := visible_projects(user).filter(name=project_name).first()):
        raise no_project(project_name)
    role = Role.MAINTAINER if user.is_superuser else Role(Membership.objects.get(user=user, project=project).role)
    return Caller(user.username, project, role, is_operator)
