"""Who sees what, and managing projects, members, tokens and users."""

import re

import pytest
from django.apps import apps
from django.contrib import admin
from django.test import Client

from tests.support.browsing import logged_in, text_of
from tests.support.forms import link, secret_in
from tests.support.helpers import chat_turn, refused

ACCESS = "/admin/p/default/access/"
TOKENS, MEMBERS = "/admin/access/tokens/", "/admin/access/members/"


def test_another_projects_pages_answer_as_those_of_no_project(visit, local):
    from sciencediscovery.access import accounts
    from sciencediscovery.web.pages.routing import PAGES

    with local.start_run(agent="hidden-agent", run_id="hidden-run") as run:
        step = chat_turn(run, []).step
    accounts.create_project("mine")
    member = logged_in("maintainer", "mine")
    assert "Record your first run" in visit("/admin/", client=member)
    values = {"pool": step.pool, "digest": step.digest, "number": "0", "extension": "png", "kind": "run"}
    routes = [re.sub(r"<\w+:(?!project)(\w+)>", lambda name: values.get(name[1], run.id), page.route) for page in PAGES]
    assert len(routes) > 15
    routes += [
        admin.site.get_model_admin(model).route for model in apps.get_models() if admin.site.is_registered(model)
    ]
    for route in routes:
        theirs, absent, mine = (
            member.get("/admin/" + route.replace("<str:project>", name), follow=True)
            for name in ("default", "nothing", "mine")
        )
        assert "hidden-agent" not in mine.text and "/p/default/" not in mine.text, route
        if "<str:project>" in route:
            assert theirs.status_code == absent.status_code == 404
            assert text_of(theirs.text).replace("default", "nothing") == text_of(absent.text)


@pytest.mark.parametrize("role", ["reader", "writer"])
def test_only_maintainers_manage_access_and_only_admins_users_and_projects(visit, role):
    from sciencediscovery.access.models import Token

    member, maintainer = logged_in(role), logged_in("maintainer")
    token = {"project": "default", "role": "reader"}
    assert member.get(ACCESS).status_code == member.post(f"{TOKENS}add/", token).status_code == 403
    assert maintainer.get(ACCESS).url == f"{TOKENS}?project=default"
    assert ACCESS not in visit("runs/", client=member) and ACCESS in visit("runs/", client=maintainer)
    assert maintainer.post("/admin/users/add/", {"username": "new"}).status_code == 403
    assert maintainer.post("/admin/projects/add/", {"name": "new"}).status_code == 403
    for project, wanted in (("default", "operator"), ("", "operator"), ("", "reader")):
        assert maintainer.post(f"{TOKENS}add/", {"project": project, "role": wanted}).status_code == 400
    assert not Token.objects.exists()


def test_a_new_token_works_is_shown_once_and_is_revoked_only_from_its_project(visit):
    from sciencediscovery.access import accounts, rights

    maintainer = logged_in("maintainer")
    response = maintainer.post(f"{TOKENS}add/", {"project": "default", "role": "writer", "name": "<b>ci", "days": "30"})
    secret = secret_in(response)
    assert rights.of_token(secret).role == "writer"
    assert (
        secret[13:]
        not in f"{response.headers}{response.cookies}{dict(maintainer.session)}{maintainer.get(TOKENS).text}"
    )
    accounts.create_project("other")
    revoke = link(visit(TOKENS, client=maintainer), f"Revoke {secret[:12]}")
    assert logged_in("maintainer", "other").post(revoke).status_code == 404
    assert "&lt;b&gt;ci" in visit(revoke, client=maintainer)
    assert rights.of_token(secret)
    newer = accounts.create_token(accounts.get_project("default"), "reader")
    assert [maintainer.post(revoke).status_code for _ in range(2)] == [302, 302]
    assert rights.of_token(newer)
    with refused("TOKEN_REVOKED"):
        rights.of_token(secret)


def test_an_admin_makes_a_project_and_a_user_who_joins_and_leaves_it(visit):
    admin, person = visit.client, Client(headers={"host": "localhost"})
    assert "INVALID_NAME" in admin.post("/admin/projects/add/", {"name": "no spaces"}).text
    assert admin.post("/admin/projects/add/", {"name": "lab"}).url == f"{TOKENS}?project=lab"
    assert "PROJECT_EXISTS" in admin.post("/admin/projects/add/", {"name": "lab"}).text
    password = secret_in(admin.post("/admin/users/add/", {"username": "chemist"}))
    assert "USER_EXISTS" in admin.post("/admin/users/add/", {"username": "chemist"}).text
    assert person.post("/admin/login/", {"username": "chemist", "password": password}).status_code == 302
    assert "not a member of any project" in visit("/admin/", client=person)
    assert (
        "USER_NOT_FOUND"
        in admin.post(f"{MEMBERS}add/", {"project": "lab", "username": "nobody", "role": "reader"}).text
    )
    admin.post(f"{MEMBERS}add/", {"project": "lab", "username": "chemist", "role": "maintainer"})
    remove, change = (link(visit(MEMBERS), f"{action} chemist") for action in ("Remove", "Change role of"))
    assert "OWN_ACCOUNT" in person.post(remove).text
    assert "OWN_ACCOUNT" in person.post(change, {"role": "writer"}).text
    assert "chemist" in visit(remove)
    visit(MEMBERS, client=person)
    admin.post(remove)
    visit("/admin/p/lab/runs/", 404, client=person)
    admin.post(link(visit("/admin/users/"), "Change rights of chemist"))
    visit("/admin/", 302, client=person)


def test_a_token_is_found_by_all_of_it_or_by_its_prefix_as_shown(visit, orm):
    from sciencediscovery.access import accounts

    leaked = accounts.create_token(orm, "writer", name="leaked")
    accounts.create_token(orm, "writer", name="another")
    for pasted in (leaked, f"{leaked[:12]}…"):
        listed = text_of(visit(TOKENS, q=pasted))
        assert "leaked" in listed and "another" not in listed


def test_a_form_from_another_site_is_refused(visit):
    browser = Client(enforce_csrf_checks=True, headers={"host": "localhost"})
    browser.cookies = visit.client.cookies
    refusal = browser.post(f"{TOKENS}add/", {"project": "default", "role": "reader"})
    assert refusal.status_code == 403 and "Nothing was changed" in refusal.text
    assert visit.client.post("/admin/p/default/runs/").status_code == 405


def test_adding_a_member_again_is_an_error_and_only_the_role_of_a_member_can_change(visit, orm):
    from sciencediscovery.access import accounts
    from sciencediscovery.access.models import Membership

    accounts.create_project("other")
    accounts.create_user("chemist")
    accounts.set_role("chemist", orm, "maintainer")
    maintainer, rows = logged_in("maintainer"), Membership.objects.filter(user__username="chemist")
    form = {"username": "chemist", "project": "default", "role": "reader"}
    again = maintainer.post(f"{MEMBERS}add/", form)
    assert again.status_code == 400 and "chemist is a maintainer of default already" in again.text
    assert maintainer.post(f"{MEMBERS}add/", form | {"project": "other"}).status_code == 400
    assert list(rows.values_list("project__name", "role")) == [("default", "maintainer")]
    maintainer.post(link(visit(MEMBERS), "Change role of chemist"), form | {"project": "other"})
    assert list(rows.values_list("project__name", "role")) == [("default", "reader")]


def test_an_admin_changes_the_rights_and_password_of_others_but_not_their_own(visit):
    from django.contrib.auth.models import User

    from sciencediscovery.access import accounts, rights

    User.objects.create_superuser("root")  # As `manage.py createsuperuser` does.
    accounts.create_user("chemist")
    root = Client(headers={"host": "localhost"})
    root.force_login(accounts.get_user("root"))
    users = visit("/admin/users/", client=root)
    for form in ({"is_active": "on"}, {"is_superuser": "on"}):
        assert "OWN_ACCOUNT" in root.post(link(users, "Change rights of root"), form).text
    assert "OWN_ACCOUNT" in root.post(link(users, "New password for root")).text
    change = link(users, "Change rights of chemist")
    root.post(change, {"is_active": "on", "is_operator": "on", "username": "renamed"})
    assert rights.of_user(accounts.get_user("chemist")).is_operator
    assert re.search(r'name="is_operator"[^>]* checked', visit(change))
    password = secret_in(root.post(link(users, "New password for chemist")))
    assert accounts.get_user("chemist").check_password(password)


def test_only_an_admin_makes_and_sees_operators_tokens(visit):
    from sciencediscovery.access import rights

    for project, role in (("default", "operator"), ("", "reader")):
        refusal = visit.client.post(f"{TOKENS}add/", {"project": project, "role": role})
        assert refusal.status_code == 400 and "every other token has one" in refusal.text
    secret = secret_in(visit.client.post(f"{TOKENS}add/", {"role": "operator"}))
    assert rights.of_token(secret).is_operator
    revoke = link(visit(TOKENS, role__exact="operator"), f"Revoke {secret[:12]}")
    maintainer = logged_in("maintainer")
    assert secret[:12] not in visit(TOKENS, client=maintainer, role__exact="operator")
    assert (maintainer.post(revoke).status_code, logged_in("operator").post(revoke).status_code) == (404, 403)
