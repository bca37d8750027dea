"""Creating and changing projects, tokens, users and memberships."""

import secrets
from datetime import datetime

from django.contrib.auth.models import Permission, User
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Model

from cas.errors import Conflict, Invalid, NotFound
from cas.models import Project
from cas.objects import no_project
from cas.references import sha256
from sciencediscovery.access.models import Membership, Token
from sciencediscovery.protocol import Role
from versioning.payloads.masking import without_tokens


def get_project(name: str) -> Project:
    if name.isprintable() and (project := Project.objects.filter(name=name).first()):
        return project
    raise no_project(name)


def get_user(name: str) -> User:
    if user := User.objects.filter(username=name).first():
        return user
    raise NotFound("USER_NOT_FOUND", f"There is no user {name!r}.")


@transaction.atomic
def create_project(name: str) -> Project:
    project = Project(name=name)
    _save_new(project, "PROJECT_EXISTS")
    return project


def create_token(project: Project | None, role: Role, *, name: str = "", expires: datetime | None = None) -> str:
    """Returns the token's secret, which cannot be shown again."""
    prefix = "sdt_" + secrets.token_hex(4)
    secret = f"{prefix}_{secrets.token_hex(32)}"
    token = Token(prefix=prefix, secret_hash=sha256(secret), project=project, role=role, expires_at=expires)
    token.name = without_tokens(name)
    _save_new(token, "TOKEN_EXISTS")
    return secret


def revoke_token(token_or_prefix: str) -> None:
    if not Token.objects.filter(prefix=token_or_prefix[:12]).update(revoked=True):
        raise NotFound("TOKEN_NOT_FOUND", "No token starts that way. `sciencediscovery token list` shows the prefixes.")


@transaction.atomic
def create_user(name: str, *, admin: bool = False, operator: bool = False) -> str:
    """Returns a generated password. Until they join a project, someone who is not an admin sees nothing."""
    user = User(username=name, is_staff=True, is_superuser=admin)
    password = _set_random_password(user)
    _save_new(user, "USER_EXISTS")
    if operator:
        user.user_permissions.add(Permission.objects.get(codename="operate"))
    return password


def reset_password(name: str) -> str:
    user = get_user(name)
    password = _set_random_password(user)
    user.save()
    return password


def set_role(name: str, project: Project, role: Role) -> None:
    """Makes the user a member if they are not one yet."""
    Membership.objects.update_or_create(user=get_user(name), project=project, defaults={"role": role})


def remove_member(name: str, project: Project) -> None:
    Membership.objects.filter(user=get_user(name), project=project).delete()


@transaction.atomic
def set_rights(name: str, *, admin: bool, operator: bool, active: bool) -> None:
    """A user who is not active cannot log in, and their sessions end."""
    user = get_user(name)
    user.is_superuser, user.is_active = admin, active
    user.save()
    operate = Permission.objects.get(codename="operate")
    if operator:
        user.user_permissions.add(operate)
    else:
        user.user_permissions.remove(operate)


@transaction.atomic
def create_first_admin() -> str | None:
    """The password of a new user `admin`, or None if the store has an admin or that name is taken."""
    if User.objects.filter(is_superuser=True).exists() or User.objects.filter(username="admin").exists():
        return None
    return create_user("admin", admin=True)


def _set_random_password(user: User) -> str:
    password = secrets.token_urlsafe(15)
    user.set_password(password)
    return password


def _save_new(row: Model, code_if_taken: str) -> None:
    try:
        row.full_clean(validate_unique=False)
    except ValidationError as error:
        raise Invalid("INVALID_NAME", " ".join(error.messages)) from None
    try:
        row.validate_unique()
    except ValidationError as error:
        raise Conflict(code_if_taken, " ".join(error.messages)) from None
    row.save()
