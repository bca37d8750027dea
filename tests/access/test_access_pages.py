"""Who sees what, and managing projects, members, tokens and users."""

import re

import pytest
from django.test import Client

from tests.support.browsing import logged_in, text_of
from tests.support.helpers import chat_turn, refused

ACCESS = "/admin/p/default/access/"


def secret_in(response):
    assert response.status_code == 200 and "no-store" in response["Cache-Control"]
    return re.search(r'class="command"><code>([^<]*)<', response.text)[1]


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
    assert member.get(ACCESS).status_code == member.post(ACCESS, {"action": "new-token"}).status_code == 403
    assert ACCESS not in visit("runs/", client=member) and ACCESS in visit("runs/", client=maintainer)
    assert maintainer.post("/admin/users/", {"action": "new-token"}).status_code == 403
    assert maintainer.post("/admin/projects/", {"name": "new"}).status_code == 403
    assert maintainer.post(ACCESS, {"action": "new-token", "role": "operator"}).status_code == 400
    assert not Token.objects.exists()


def test_a_new_token_works_is_shown_once_and_is_revoked_only_from_its_project(visit):
    from sciencediscovery.access import accounts, rights

    maintainer = logged_in("maintainer")
    response = maintainer.post(ACCESS, {"action": "new-token", "role": "writer", "name": "<b>ci", "days": "30"})
    secret = secret_in(response)
    assert rights.of_token(secret).role == "writer"
    assert (
        secret[13:]
        not in f"{response.headers}{response.cookies}{dict(maintainer.session)}{maintainer.get(ACCESS).text}"
    )
    accounts.create_project("other")
    revoke = {"action": "revoke", "prefix": secret[:12]}
    assert logged_in("maintainer", "other").post("/admin/p/other/access/", revoke).status_code == 404
    assert rights.of_token(secret)
    maintainer.post(ACCESS, revoke)
    with refused("TOKEN_REVOKED"):
        rights.of_token(secret)


def test_an_admin_makes_a_project_and_a_user_who_joins_and_leaves_it(visit):
    admin, person = visit.client, Client(headers={"host": "localhost"})
    assert "INVALID_NAME" in admin.post("/admin/projects/", {"name": "no spaces"}).text
    access = admin.post("/admin/projects/", {"name": "lab"})["Location"]
    password = secret_in(admin.post("/admin/users/", {"action": "new-user", "name": "chemist"}))
    assert person.post("/admin/login/", {"username": "chemist", "password": password}).status_code == 302
    assert "not a member of any project" in visit("/admin/", client=person)
    assert "USER_NOT_FOUND" in admin.post(access, {"action": "set-role", "name": "nobody", "role": "reader"}).text
    admin.post(access, {"action": "set-role", "name": "chemist", "role": "maintainer"})
    assert "OWN_ACCOUNT" in person.post(access, {"action": "remove", "name": "chemist"}).text
    admin.post(access, {"action": "remove", "name": "chemist"})
    visit("/admin/p/lab/runs/", 404, client=person)
    admin.post("/admin/users/", {"action": "rights", "name": "chemist"})
    visit("/admin/", 302, client=person)


def test_a_form_from_another_site_is_refused(visit):
    browser = Client(enforce_csrf_checks=True, headers={"host": "localhost"})
    browser.cookies = visit.client.cookies
    refusal = browser.post(ACCESS, {"action": "new-token"})
    assert refusal.status_code == 403 and "Nothing was changed" in refusal.text
    assert visit.client.post("/admin/p/default/runs/").status_code == 405
