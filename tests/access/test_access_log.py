"""Every change of access is in the operators' log, for those who may see it."""

import pytest

from tests.support.browsing import logged_in, text_of
from tests.support.forms import fields_of, link, secret_in

TOKENS, MEMBERS, USERS = "/admin/access/tokens/", "/admin/access/members/", "/admin/users/"
LOG = "/admin/maintenance/log/"


def story(client):
    entries = client.get("/api/v1/audit-log").json()["results"]
    return [(entry["actor"], entry["action"], entry["project_name"], entry["subject"]) for entry in reversed(entries)]


def test_changes_in_the_browser_are_logged_with_their_actor_and_without_secrets(visit, accounts):
    accounts.create_user("root", admin=True)
    root, chemist = visit.client, logged_in()
    root.force_login(accounts.get_user("root"))

    def submit(page, label, **values):
        url = link(visit(page), label)
        return root.post(url, fields_of(visit(url), **values))

    root.post("/admin/projects/add/", {"name": "lab"})
    secrets = [secret_in(root.post(f"{USERS}add/", {"username": "chemist"}))]
    secrets += [secret_in(submit(USERS, "New password for chemist")), "a password of my own"]
    submit(USERS, "Change rights of chemist", is_operator="on")
    submit(USERS, "Change rights of chemist")
    root.post(f"{MEMBERS}add/", {"username": "chemist", "project": "lab", "role": "maintainer"})
    chemist.force_login(accounts.get_user("chemist"))
    own = {"old_password": secrets[1], "new_password1": secrets[2], "new_password2": secrets[2]}
    assert chemist.post("/admin/password_change/", own, follow=True).redirect_chain[-1][0].endswith("/done/")
    token = secret_in(chemist.post(f"{TOKENS}add/", {"project": "lab", "role": "writer", "name": "<b>ci"}))
    submit(MEMBERS, "Change role of chemist", role="reader")
    submit(MEMBERS, "Remove chemist")
    store_wide = secret_in(root.post(f"{TOKENS}add/", {"role": "operator", "name": token}))
    submit(TOKENS, f"Revoke {store_wide[:12]}")

    everything = [
        ("local", "create user", "", "root"),
        ("root", "create project", "lab", "lab"),
        ("root", "create user", "", "chemist"),
        ("root", "change password", "", "chemist"),
        ("root", "change rights", "", "chemist"),
        ("root", "add member", "lab", "chemist"),
        ("chemist", "change password", "", "chemist"),
        ("chemist", "create token", "lab", token[:12]),
        ("root", "change role", "lab", "chemist"),
        ("root", "revoke token", "lab", token[:12]),
        ("root", "remove member", "lab", "chemist"),
        ("root", "create token", "", store_wide[:12]),
        ("root", "revoke token", "", store_wide[:12]),
    ]
    assert story(logged_in("operator")) == everything
    assert story(logged_in("maintainer", "lab")) == [entry for entry in everything if entry[2] == "lab"]
    assert story(logged_in("maintainer", "default")) == []
    assert logged_in("writer", "lab").get("/api/v1/audit-log").status_code == 403
    page = visit(LOG)
    for words in ("role: reader, was: maintainer", "operator: yes", "its maker chemist lost this role", "<b>ci"):
        assert words in text_of(page)
    shown = page + root.get("/api/v1/audit-log").text
    assert not [secret for secret in (*secrets, token[13:], store_wide[13:]) if secret in shown]


def test_changes_by_commands_are_logged(cli, local, accounts, monkeypatch):
    from django.core.management import call_command

    cli("project", "create", "lab")
    cli("user", "create", "chemist")
    cli("user", "grant", "chemist", "--project", "lab")
    cli("user", "password", "chemist")
    cli("token", "revoke", cli("token", "create").stdout.strip())
    call_command("createsuperuser", username="root", email="", interactive=False, verbosity=0)
    monkeypatch.setattr("getpass.getpass", lambda **_prompt: "a password of my own")
    call_command("changepassword", "root")
    accounts.get_user("root").delete()
    entries = local.audit_log()[::-1]
    assert {entry.actor for entry in entries} == {"local"}
    assert ", ".join(entry.action for entry in entries) == (
        "create project, create user, add member, change password, create token, revoke token, "
        "create user, change password, delete user"
    )


def test_a_change_that_cannot_be_logged_is_not_made(accounts, orm, monkeypatch):
    from django.contrib.auth.models import User

    from cas.models import Project
    from sciencediscovery.access.changes import Actor
    from sciencediscovery.access.models import Membership, Token

    def tables():
        return [list(model.objects.order_by("pk").values()) for model in (User, Project, Membership, Token)]

    accounts.create_user("chemist")
    accounts.add_member("chemist", orm, "writer")
    token, other = accounts.create_token(orm, "reader"), accounts.create_project("other")
    before = tables()
    monkeypatch.setattr(Actor, "log", lambda *_arguments, **_details: 1 / 0)
    for change in (
        lambda: accounts.create_project("new"),
        lambda: accounts.create_user("new"),
        lambda: accounts.reset_password("chemist"),
        lambda: accounts.set_rights("chemist", admin=True),
        lambda: accounts.add_member("chemist", other, "reader"),
        lambda: accounts.set_role("chemist", orm, "reader"),
        lambda: accounts.remove_member("chemist", orm),
        lambda: accounts.create_token(orm, "reader"),
        lambda: accounts.revoke_token(token),
    ):
        with pytest.raises(ZeroDivisionError):
            change()
        assert tables() == before
