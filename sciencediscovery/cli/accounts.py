"""Projects, tokens and users. These verbs work on the data directory, so they run on the server's machine."""

import functools
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import (
    Command,
    data_dir_option,
    json_option,
    local_data_dir,
    location,
    main,
    print_json,
    print_table,
    project_option,
    report,
)

if TYPE_CHECKING:
    from cas.models import Project

_ROLES = click.Choice(["reader", "writer", "maintainer"], case_sensitive=False)


def on_store(command: Command, *, create: bool = False) -> Command:
    @data_dir_option
    @json_option
    @functools.wraps(command)
    def connected(**arguments: Any) -> Any:
        from sciencediscovery.store.opening import Store

        return Store(local_data_dir(), create=create).run(lambda: command(**arguments))

    return connected


on_store_creating_it = functools.partial(on_store, create=True)


def _chosen_project() -> "Project":
    from sciencediscovery import config
    from sciencediscovery.access import accounts

    return accounts.get_project(location().project or config.setting("PROJECT") or config.DEFAULT_PROJECT)


@main.group()
def project() -> None:
    """Create and list projects."""


@project.command("create")
@click.argument("name")
@on_store_creating_it
def create_project(name: str, as_json: bool) -> None:
    """Create a project."""
    from sciencediscovery.access import accounts

    report({"name": accounts.create_project(name).name}, f"Created project {name}.", as_json=as_json)


@project.command("list")
@on_store
def list_projects(as_json: bool) -> None:
    """List projects."""
    from cas.models import Project

    names = list(Project.objects.order_by("name").values_list("name", flat=True))
    report([{"name": name} for name in names], "\n".join(names), as_json=as_json)


@main.group()
def token() -> None:
    """Create, list and revoke tokens."""


@token.command("create")
@project_option
@click.option("--role", type=_ROLES, help="[default: writer]")
@click.option("--operator", is_flag=True, help="For store-wide jobs, rather than for a project.")
@click.option("--name", default="", help="What it is for.")
@click.option("--days", type=click.IntRange(1, 36_500), help="Let it expire.")
@on_store_creating_it
def create_token(role: str | None, operator: bool, name: str, days: int | None, as_json: bool) -> None:
    """Create a token and print it. It cannot be shown again."""
    from sciencediscovery.access import accounts
    from sciencediscovery.protocol import Role

    if operator and (role or location().project):
        raise click.UsageError("An operator's token has no --project or --role.")
    expires = datetime.now(UTC) + timedelta(days) if days else None
    owner, granted = (None, Role.OPERATOR) if operator else (_chosen_project(), Role(role or "writer"))
    secret = accounts.create_token(owner, granted, name=name, expires=expires)
    report({"token": secret}, secret, as_json=as_json)


@token.command("list")
@on_store
def list_tokens(as_json: bool) -> None:
    """List tokens by their prefixes. A token's maker is known only if it was made in the browser."""
    from sciencediscovery.access.models import Token

    headings = ("prefix", "name", "project", "role", "expires", "revoked", "maker")
    columns = ("prefix", "name", "project__name", "role", "expires_at", "revoked", "maker__username")
    rows = list(Token.objects.order_by("pk").values_list(*columns))
    if as_json:
        print_json([dict(zip(headings, row, strict=True)) for row in rows])
    else:
        cells = ([*(cell or "-" for cell in row), maker or "not known"] for *row, maker in rows)
        print_table([heading.upper() for heading in headings], cells)


@token.command("revoke")
@click.argument("prefix")
@on_store
def revoke_token(prefix: str, as_json: bool) -> None:
    """Revoke a token, for good."""
    from sciencediscovery.access import accounts

    accounts.revoke_token(prefix)
    report({"revoked": True}, "Revoked.", as_json=as_json)


@main.group()
def user() -> None:
    """Create the people who log in to the browser."""


@user.command("create")
@click.argument("name")
@click.option("--admin", is_flag=True, help="With every right, in every project.")
@click.option("--operator", is_flag=True, help="May run store-wide jobs.")
@on_store_creating_it
def create_user(name: str, admin: bool, operator: bool, as_json: bool) -> None:
    """Create a user, and print a generated password."""
    from sciencediscovery.access import accounts

    password = accounts.create_user(name, admin=admin, operator=operator)
    report({"password": password}, password, as_json=as_json)


@user.command("grant")
@click.argument("name")
@project_option
@click.option("--role", type=_ROLES, help="[default: reader, or the role that they have]")
@on_store
def grant(name: str, role: str | None, as_json: bool) -> None:
    """Give a user a role in a project. Lowering it revokes the tokens that they made with a higher one."""
    from sciencediscovery.access import accounts
    from sciencediscovery.protocol import Role

    chosen = _chosen_project()
    had = accounts.add_member(name, chosen, Role(role or "reader")).role
    role = role or had
    revoked = [token.prefix for token in accounts.set_role(name, chosen, Role(role), was=Role(had))]
    text = f"{name} is a {role} of {chosen.name}."
    if role != had:
        text += f" They were a {had}."
    if revoked:
        text += f" Tokens that they made are revoked: {', '.join(revoked)}."
    report({"user": name, "project": chosen.name, "role": role, "revoked_tokens": revoked}, text, as_json=as_json)


@user.command("password")
@click.argument("name")
@on_store
def reset_password(name: str, as_json: bool) -> None:
    """Replace a user's password with a generated one."""
    from sciencediscovery.access import accounts

    password = accounts.reset_password(name)
    report({"password": password}, password, as_json=as_json)
