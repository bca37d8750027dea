"""A form takes effect once, shows its secret to whichever answer the browser keeps, and undoes nobody's work."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest
from django.test import Client

from tests.support.browsing import logged_in, text_of
from tests.support.forms import fields_of, link, secret_in
from tests.support.helpers import refused

TOKENS, MEMBERS, USERS = "/admin/access/tokens/", "/admin/access/members/", "/admin/users/"
SENT_BEFORE = "sent before, so nothing more was changed"


def test_a_form_sent_again_shows_the_same_secret_briefly_and_only_while_it_works(visit, accounts):
    from django.db.models import F

    from cas.models import OperatorLogEntry
    from sciencediscovery.access.admin.forms import SECRET_REPEATED_FOR

    def sent_twice(url, page, **values):
        form = fields_of(visit(page), **values)
        secret = secret_in(visit.client.post(url, form))
        again = visit.client.post(url, form)
        assert secret_in(again) == secret and SENT_BEFORE in again.text
        return secret, lambda: visit.client.post(url, form, follow=True).text

    first_password, create_again = sent_twice(f"{USERS}add/", USERS, username="chemist")
    reset = link(visit(USERS), "New password for chemist")
    password, reset_again = sent_twice(reset, reset)
    token, token_again = sent_twice(f"{TOKENS}add/", TOKENS, project="default", role="reader")
    accounts.revoke_token(token)
    assert first_password not in create_again() and token not in token_again() and password in reset_again()
    OperatorLogEntry.objects.update(created_at=F("created_at") - SECRET_REPEATED_FOR - timedelta(seconds=1))
    late = reset_again()
    assert password not in late and SENT_BEFORE in late
    assert accounts.get_user("chemist").check_password(password)
    assert OperatorLogEntry.objects.count() == 4


def test_only_the_same_form_from_the_same_person_counts_as_a_repeat(visit):
    form = fields_of(visit(TOKENS), project="default", role="reader")
    sendings = [
        (visit.client, form),
        (visit.client, form | {"name": "another"}),
        (visit.client, fields_of(visit(TOKENS), project="default", role="reader")),
        (logged_in(), form),
        *[(visit.client, form | {"form_id": ""})] * 2,
    ]
    assert len({secret_in(client.post(f"{TOKENS}add/", fields)) for client, fields in sendings}) == len(sendings)


@pytest.mark.parametrize(("form_id", "is_derived"), [(None, True), ("1", False), ("0" * 128, False)])
def test_a_secret_is_derived_only_from_a_form_id_that_the_server_drew(visit, form_id, is_derived):
    from cas.models import OperatorLogEntry
    from sciencediscovery.access.models import Token

    form = fields_of(visit(TOKENS), project="default", role="reader")
    form["form_id"] = form_id or form["form_id"]
    first = secret_in(visit.client.post(f"{TOKENS}add/", form))
    assert SENT_BEFORE in visit.client.post(f"{TOKENS}add/", form, follow=True).text
    for model in (Token, OperatorLogEntry):  # As in a backup from before, whose holder sends the same form.
        model.objects.all().delete()
    assert (secret_in(visit.client.post(f"{TOKENS}add/", form)) == first) == is_derived


def test_another_login_of_the_same_person_is_not_shown_the_secret(visit, accounts):
    accounts.create_user("root", admin=True)
    laptop, desktop = Client(headers={"host": "localhost"}), Client(headers={"host": "localhost"})
    for client in (laptop, desktop):
        client.force_login(accounts.get_user("root"))
    for page, values in ((USERS, {"username": "chemist"}), (TOKENS, {"project": "default", "role": "reader"})):
        form = fields_of(visit(page, client=laptop), **values)
        secret = secret_in(laptop.post(f"{page}add/", form))
        again = desktop.post(f"{page}add/", form, follow=True).text
        assert SENT_BEFORE in again and secret not in again


@pytest.mark.parametrize("change", [{"active": False}, {"admin": False}])
def test_two_admins_cannot_take_each_others_rights_at_once(accounts, change):
    from sciencediscovery.access.changes import Actor

    for name in ("first", "second"):
        accounts.create_user(name, admin=True)
    first, second = Actor(accounts.get_user("first")), Actor(accounts.get_user("second"))
    accounts.set_rights("second", **change, by=first)
    with refused("ROLE_REQUIRED"):
        accounts.set_rights("first", **change, by=second)


def test_no_table_holds_a_secret_or_the_form_id_that_it_comes_from(visit, accounts):
    from django.db import connection

    from cas.db import sql

    hidden = []
    for page, values in ((USERS, {"username": "chemist"}), (TOKENS, {"project": "default", "role": "reader"})):
        form = fields_of(visit(page), **values)
        hidden += [form["form_id"][:64], *(secret_in(visit.client.post(f"{page}add/", form))[-20:] for _ in range(2))]
    tables = connection.introspection.table_names()
    kept = f"{[sql.query(f'SELECT * FROM {table}') for table in tables]} {dict(visit.client.session)}"
    assert "chemist" in kept and not [text for text in hidden if text in kept + str(visit.client.cookies)]


def test_requests_that_arrive_together_change_things_once_and_all_show_the_result(server, admin_cookies, project_name):
    from cas.models import OperatorLogEntry
    from sciencediscovery.access import rights

    name = project_name
    with (
        httpx.Client(base_url=server.url, cookies=admin_cookies, timeout=120) as browser,
        ThreadPoolExecutor(3) as pool,
    ):

        def together(url, page=None, **values):
            form = fields_of(browser.get(page or url).text, **values)
            return list(pool.map(lambda _: browser.post(url, data=form, follow_redirects=True), range(3)))

        def one_secret(answers):
            [secret] = set(map(secret_in, answers))
            return secret

        def row(page, label):
            return link(browser.get(page, params={"q": name}).text, label)

        answers = together("/admin/projects/add/", name=name)
        one_secret(together(f"{USERS}add/", username=name))
        password = one_secret(together(row(USERS, f"New password for {name}")))
        token = one_secret(together(f"{TOKENS}add/", project=name, role="writer", name=name))
        assert server.store.run(lambda: rights.of_token(token)).role == "writer"
        answers += together(f"{MEMBERS}add/", username=name, project=name, role="reader")
        answers += together(row(MEMBERS, f"Change role of {name}"), role="writer")
        answers += together(row(MEMBERS, f"Remove {name}"))
        answers += together(row(TOKENS, f"Revoke {token[:12]}"))
    assert {answer.status_code for answer in answers} == {200}

    def outcome():
        from sciencediscovery.access import accounts

        assert accounts.get_user(name).check_password(password)
        return [
            entry.action for entry in OperatorLogEntry.objects.filter(subject__in=[name, token[:12]]).order_by("pk")
        ]

    assert ", ".join(server.store.run(outcome)) == (
        "create project, create user, change password, create token, add member, change role, remove member, "
        "revoke token"
    )


def test_removing_again_says_so_and_spares_a_member_who_has_come_back(visit, accounts, orm):
    accounts.create_user("chemist")
    form = fields_of(visit(MEMBERS), username="chemist", project="default", role="writer")
    visit.client.post(f"{MEMBERS}add/", form)
    remove = link(visit(MEMBERS), "Remove chemist")
    other_tab = fields_of(visit(remove))
    visit.client.post(remove, fields_of(visit(remove)))
    assert SENT_BEFORE in visit.client.post(f"{MEMBERS}add/", form, follow=True).text
    assert not orm.membership_set.exists()
    accounts.add_member("chemist", orm, "reader")
    for again in (visit.client.post(remove, other_tab, follow=True), visit.client.get(remove, follow=True)):
        assert again.status_code == 200 and "was removed before" in again.text
    assert orm.membership_set.get().role == "reader"
    accounts.create_project("other")
    assert logged_in("maintainer", "other").get(remove).status_code == 404


@pytest.mark.parametrize(
    ("meanwhile", "edit", "expected"),
    [
        ({"active": False}, {"is_operator": None}, "admin cannot log in"),
        ({"operator": False}, {"is_superuser": None}, ""),
        ({"admin": False}, {"is_active": None}, "operator cannot log in"),
        ({"admin": False, "operator": False, "active": False}, {}, "cannot log in"),
    ],
)
def test_a_stale_user_form_changes_only_what_was_edited(visit, accounts, meanwhile, edit, expected):
    accounts.create_user("chemist", admin=True, operator=True)
    change = link(visit(USERS), "Change rights of chemist")
    stale = fields_of(visit(change), **edit)
    accounts.set_rights("chemist", **meanwhile)
    assert visit.client.post(change, stale).status_code == 302
    assert " ".join(re.findall(r'class="badge (?:info|warn)">([^<]*)', visit(USERS, q="chemist"))) == expected


def test_a_stale_role_form_leaves_the_newer_role(visit, accounts, orm):
    accounts.create_user("chemist")
    accounts.add_member("chemist", orm, "maintainer")
    change = link(visit(MEMBERS), "Change role of chemist")
    stale = fields_of(visit(change))
    accounts.set_role("chemist", orm, "reader")
    assert "nothing was changed" in visit.client.post(change, stale, follow=True).text
    refusal = visit.client.post(change, stale | {"role": "writer"})
    assert refusal.status_code == 409 and "chemist is a reader of default" in text_of(refusal.text)
    assert orm.membership_set.get().role == "reader"


def test_a_password_change_that_was_under_way_does_not_enable_the_user(accounts):
    accounts.create_user("chemist", admin=True)
    as_it_was = accounts.get_user("chemist")
    accounts.set_rights("chemist", active=False, admin=False)
    accounts.set_password(as_it_was, "a long new password")
    user = accounts.get_user("chemist")
    assert (user.is_active, user.is_superuser, user.check_password("a long new password")) == (False, False, True)


@pytest.mark.parametrize("disabled_by", ["page", "shell", "0.1.0"])
def test_enabling_a_user_revives_no_session(visit, accounts, disabled_by):
    from django.contrib.auth.models import User

    form = {"username": "chemist", "password": accounts.create_user("chemist")}
    laptop, user = Client(headers={"host": "localhost"}), accounts.get_user("chemist")
    laptop.post("/admin/login/", form)
    visit("/admin/", client=laptop)
    change = link(visit(USERS), "Change rights of chemist")
    if disabled_by == "shell":
        for user.is_active in (False, True):
            user.save()
    else:
        if disabled_by == "page":
            visit.client.post(change, fields_of(visit(change), is_active=None))
        else:
            User.objects.filter(pk=user.pk).update(is_active=False)
        visit.client.post(change, fields_of(visit(change), is_active="on"))
    visit("/admin/", 302, client=laptop)
    assert laptop.get("/api/v1/projects/default/runs").status_code == 401
    laptop.post("/admin/login/", form)
    visit("/admin/", client=laptop)
    visit(USERS)


def test_the_command_lowers_a_role_only_when_it_is_given_one(cli, accounts, orm):
    from sciencediscovery.access.changes import Actor

    accounts.create_user("chemist")
    accounts.add_member("chemist", orm, "maintainer")
    token = accounts.create_token(orm, "writer", by=Actor(accounts.get_user("chemist")))
    assert cli("user", "grant", "chemist").stdout == "chemist is a maintainer of default.\n"
    assert cli("user", "grant", "chemist", "--role", "reader").stdout == (
        f"chemist is a reader of default. They were a maintainer. Tokens that they made are revoked: {token[:12]}.\n"
    )
