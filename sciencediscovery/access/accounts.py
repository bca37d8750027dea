"""Creating and changing projects, tokens, users and memberships. Each change is logged in its own transaction.

A token never has more rights than its maker. Whatever takes rights away also revokes the tokens that needed them, so
checking a token need not look at its maker, and giving the rights back revives nothing.
"""

from datetime import datetime
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import Permission, User
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.utils import timezone

from cas.errors import Conflict, Forbidden, Invalid, NotFound
from cas.models import Project
from cas.objects import no_project
from cas.references import sha256
from sciencediscovery.access import rights
from sciencediscovery.access.changes import LOCAL, Actor, changing_access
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


def create_project(name: str, *, by: Actor = LOCAL) -> Project:
    with changing_access(by):
        project = Project(name=name)
        _insert(project, "PROJECT_EXISTS")
        by.log("create project", name, project)
    return project


def create_token(
    project: Project | None, role: Role, *, name: str = "", expires: datetime | None = None, by: Actor = LOCAL
) -> str:
    """Returns the token's secret, which is not stored."""
    secret = by.new_token()
    token = Token(prefix=secret[:12], secret_hash=sha256(secret), project=project, role=role, expires_at=expires)
    token.name, token.maker = without_tokens(name), by.user
    with changing_access(by):
        if by.user and not _has_rights_of(get_user(by.name), token):
            raise Forbidden("ROLE_REQUIRED", f"You no longer have the {role} role.", role=role)
        _insert(token, "TOKEN_EXISTS")
        by.log("create token", token.prefix, project, role=role, purpose=token.name)
    return secret


def revoke_token(token_or_prefix: str, *, by: Actor = LOCAL) -> None:
    with changing_access(by):
        token = Token.objects.filter(prefix=token_or_prefix[:12]).first()
        if not token:
            raise NotFound(
                "TOKEN_NOT_FOUND", "No token starts that way. `sciencediscovery token list` shows the prefixes."
            )
        _revoke(token, by)


def working_tokens() -> QuerySet[Token]:
    unexpired = Q(expires_at=None) | Q(expires_at__gt=timezone.now())
    return Token.objects.filter(unexpired, revoked=False).select_related("project").order_by("pk")


def revoke_excess_tokens(name: str, *, by: Actor = LOCAL) -> list[Token]:
    """Revoke and return the tokens that this user made and whose rights they lack. Call it in `changing_access`."""
    user = get_user(name)  # Read again, because a `User` caches its permissions.
    excess = [token for token in working_tokens().filter(maker=user) if not _has_rights_of(user, token)]
    for token in excess:
        _revoke(token, by, reason=f"its maker {name} lost this role")
    return excess


def create_user(name: str, *, admin: bool = False, operator: bool = False, by: Actor = LOCAL) -> str:
    """Returns a generated password. Until they join a project, someone who is not an admin sees nothing."""
    password = by.new_password()
    user = User(username=name, password=make_password(password), is_staff=True, is_superuser=admin)
    with changing_access(by):
        _insert(user, "USER_EXISTS")
        if operator:
            user.user_permissions.add(Permission.objects.get(codename="operate"))
        by.log("create user", user.username, admin=admin, operator=operator)
    return password


def create_first_admin() -> str | None:
    """The password of a new user `admin`, or None if the store has an admin or that name is taken."""
    if User.objects.filter(is_superuser=True).exists() or User.objects.filter(username="admin").exists():
        return None
    return create_user("admin", admin=True)


def reset_password(name: str, *, by: Actor = LOCAL) -> str:
    password = by.new_password()
    set_password(get_user(name), password, by=by)
    return password


def set_password(user: User, password: str, *, by: Actor = LOCAL) -> None:
    """Writes only the password: hashing is slow, and the rest of `user` may be out of date by then."""
    user.password = make_password(password)
    with changing_access(by):
        User.objects.filter(pk=user.pk).update(password=user.password)
        by.log("change password", user.username)


def set_rights(
    name: str, *, admin: bool | None = None, operator: bool | None = None, active: bool | None = None, by: Actor = LOCAL
) -> list[Token]:
    """Change only the rights that are given. Returns the tokens that this revokes."""
    with changing_access(by):
        # Two admins who disabled each other at the same moment would otherwise leave the store without one.
        if by.user and not User.objects.filter(pk=by.user.pk, is_superuser=True, is_active=True).exists():
            raise Forbidden("ROLE_REQUIRED", "You are no longer an admin.")
        user, operate = get_user(name), Permission.objects.get(codename="operate")
        before = {
            "admin": user.is_superuser,
            "operator": user.user_permissions.contains(operate),
            "active": user.is_active,
        }
        given = {"admin": admin, "operator": operator, "active": active}
        changed = {right: value for right, value in given.items() if value not in (None, before[right])}
        if not changed:
            return []
        after = before | changed
        User.objects.filter(pk=user.pk).update(is_superuser=after["admin"], is_active=after["active"])
        if after["operator"]:
            user.user_permissions.add(operate)
        else:
            user.user_permissions.remove(operate)
        if "active" in changed:  # On enabling too, since a login that was under way can outlast the disabling.
            end_sessions(user)
        by.log("change rights", name, project=None, **changed)
        return revoke_excess_tokens(name, by=by)


def end_sessions(user: User) -> None:
    """Django only ignores the sessions of an inactive user, and would accept them again once the user is active."""
    from django.contrib.sessions.models import Session  # An embedded store does not install this app.

    for session in Session.objects.filter(expire_date__gt=timezone.now()):
        if session.get_decoded().get(SESSION_KEY) == str(user.pk):
            session.delete()


def add_member(name: str, project: Project, role: Role, *, by: Actor = LOCAL) -> Membership:
    """Returns their membership. Someone who is a member already keeps the role that they have."""
    with changing_access(by):
        membership, is_new = Membership.objects.get_or_create(
            user=get_user(name), project=project, defaults={"role": role}
        )
        if is_new:
            by.log("add member", name, project, role=role)
    return membership


def set_role(name: str, project: Project, role: Role, *, was: Role | None = None, by: Actor = LOCAL) -> list[Token]:
    """Returns the tokens that this revokes. With `was`, they must have that role. Without it, they may be new."""
    with changing_access(by):
        membership = Membership.objects.filter(user=get_user(name), project=project).first()
        if membership and membership.role == role:
            return []
        if was and (not membership or membership.role != was):
            now = membership or f"{name} is not a member of {project}"
            raise Conflict("ROLE_CHANGED", f"Someone else was first: {now}. Nothing was changed. Open the list again.")
        if not membership:
            add_member(name, project, role, by=by)
            return []
        Membership.objects.filter(pk=membership.pk).update(role=role)
        by.log("change role", name, project, role=role, was=membership.role)
        return revoke_excess_tokens(name, by=by)


def remove_member(name: str, project: Project, *, by: Actor = LOCAL) -> list[Token]:
    """Returns the tokens that this revokes."""
    with changing_access(by):
        if membership := Membership.objects.filter(user=get_user(name), project=project).first():
            by.log("remove member", name, project, was=membership.role, membership=membership.pk)
            membership.delete()
        return revoke_excess_tokens(name, by=by)


def _has_rights_of(user: User, token: Token) -> bool:
    if not user.is_active:
        return False
    try:
        return rights.of_user(user, token.project.name if token.project else None).has_role(Role(token.role))
    except NotFound:  # They are not a member.
        return False


def _revoke(token: Token, by: Actor, **details: str) -> None:
    if Token.objects.filter(pk=token.pk, revoked=False).update(revoked=True):
        by.log("revoke token", token.prefix, token.project, role=token.role, purpose=token.name, **details)


def _insert(row: Any, code_if_taken: str) -> None:
    try:
        row.full_clean(validate_unique=False)
    except ValidationError as error:
        raise Invalid("INVALID_NAME", " ".join(error.messages)) from None
    try:
        row.validate_unique()
    except ValidationError as error:
        raise Conflict(code_if_taken, " ".join(error.messages)) from None
    type(row).objects.bulk_create([row])  # With `save`, `signals` would log a new user a second time.
