"""Every route and page, as everyone. A new route is walked too, and is listed here if it needs an unusual role."""

import json
import re
from datetime import UTC, datetime

import pytest
from django.test import Client

import sciencediscovery as sd
from tests.support.browsing import logged_in
from tests.support.routes import CANARY, all_routes, ask, fill, fill_admin_rows, requests_for

# The name of the project, and of its run, session, thread and artifact. The second names nothing.
REAL, UNREAL = "ab12ab12ab12", "cd34cd34cd34"
PUBLIC = ("", "healthz", "api/schema/", "api/docs/", "api/", "admin/login/", "admin/logout/")

# Reading a project needs a reader and changing it a writer, except for these.
_NEEDS = {
    "reader": "CheckObject ValidateClosure DownloadView MakeManifest FindCheckpoints GetAncestry",
    "writer": "ListMaterialized",
    "maintainer": "Delete access delete access_token_changelist access_token_add access_token_change "
    "access_token_revoke access_membership_changelist access_membership_add access_membership_change "
    "access_membership_delete",
    "maintainer or operator": "StartVerify ListJobs GetJob CancelJob ListDamage ListAuditEntries GetStorage "
    "maintenance storage cas_job_changelist cas_job_add cas_job_change cas_job_cancel "
    "cas_corruptionreport_changelist cas_corruptionreport_change "
    "cas_operatorlogentry_changelist cas_operatorlogentry_change",
    "operator": "StartCollection Quarantine metrics cas_job_collect cas_corruptionreport_quarantine "
    "FindDamagedObjects Repair cas_corruptionreport_repair",
    "admin": "cas_project_add auth_user_changelist auth_user_add auth_user_change auth_user_password",
    "nobody": "cas_corruptionreport_add cas_operatorlogentry_add",
    "anyone": "WhoAmI index cas_project_changelist cas_project_change search password_change password_change_done",
}
_EDITABLE = ("auth_user_change", "access_membership_change")
_REDIRECTS = ("project-home", "access", "maintenance")
_ADMITS = {
    "reader": {"reader", "writer", "maintainer", "admin"},
    "writer": {"writer", "maintainer", "admin"},
    "maintainer": {"maintainer", "admin"},
    "maintainer or operator": {"maintainer", "operator", "admin"},
    "operator": {"operator", "admin"},
    "admin": {"admin"},
    "nobody": set(),
    "anyone": {"reader", "writer", "maintainer", "operator", "admin"},
}


def admitted(route):
    shows_a_row = route.pattern.endswith("<str:object_id>/")
    if route.method == "POST" and shows_a_row and route.name not in _EDITABLE:
        return _ADMITS["nobody"]
    if route.pattern == "admin/":
        return _ADMITS["anyone"]
    listed = (need for need, names in _NEEDS.items() if (route.name or route.pattern) in names.split())
    if need := next(listed, None):
        return _ADMITS[need]
    assert "<str:project>" in route.pattern, f"Say who may use {route}."
    return _ADMITS["reader" if route.is_page or route.method in ("GET", "HEAD") else "writer"]


def guarded():
    """Reads come first, while everything is still there."""
    found = (route for route in all_routes() if route.pattern not in PUBLIC)
    return sorted(found, key=lambda route: (route.method != "GET", route.name.endswith("delete")))


def with_token(project, role, **options):
    from sciencediscovery.access import accounts
    from sciencediscovery.protocol import Role

    token = accounts.create_token(project and accounts.get_project(project), Role(role), **options)
    client = Client(headers={"host": "localhost", "authorization": f"Bearer {token}"})
    client.token = token
    return client


def new_project(data_dir, name):
    from sciencediscovery.access import accounts

    accounts.create_project(name)
    return sd.connect(data_dir, project=name)


@pytest.fixture
def known(orm, data_dir, work, settings):
    settings.DATA_DIR = data_dir
    things = fill(new_project(data_dir, REAL), work, REAL)
    return things | {"rows": fill_admin_rows(REAL, things)}


def test_nothing_opens_without_a_live_token_or_login(known):
    from django.contrib.auth.models import User

    from sciencediscovery.access import accounts

    revoked, disabled, live = with_token(REAL, "maintainer"), logged_in(), with_token(REAL, "maintainer")
    accounts.revoke_token(revoked.token)
    User.objects.update(is_active=False)
    callers = {
        "TOKEN_REQUIRED": [Client(headers={"host": "localhost"}), disabled],
        "TOKEN_INVALID": [Client(headers={"host": "localhost", "authorization": f"Bearer {live.token[:-1]}"})],
        "TOKEN_EXPIRED": [with_token(REAL, "maintainer", expires=datetime(2020, 1, 1, tzinfo=UTC))],
        "TOKEN_REVOKED": [revoked],
    }
    for route in guarded():
        request = next(requests_for(route, REAL, known))
        for code, clients in callers.items():
            for client in [*clients, live] if route.is_page else clients:
                status, text = ask(client, route, *request)
                if route.is_page:
                    assert (status, text.partition("?")[0]) == (302, "/admin/login/"), route
                else:
                    assert status == 401 and (code in text or route.method == "HEAD"), (route, text)
    for route in (route for route in all_routes() if route.pattern in PUBLIC):
        status, text = ask(callers["TOKEN_REQUIRED"][0], route, f"/{route.pattern}", b"")
        assert status < 500 and REAL not in text, route


def test_each_role_can_do_just_what_it_should(known):
    roles = ("reader", "writer", "maintainer", "operator")
    people = [(role, logged_in(role, REAL)) for role in (*roles, "admin")]
    programs = [(role, with_token(None if role == "operator" else REAL, role)) for role in roles]
    for route in guarded():
        request = next(requests_for(route, REAL, known))
        for role, client in people if route.is_page else programs if route.pattern == "metrics" else programs + people:
            status, text = ask(client, route, *request)
            if status == 405:
                assert route.is_page and route.method == "POST"
            elif role == "operator" and ("<str:project>" in route.pattern or route.name == "cas_project_change"):
                assert status == 404, (route, role)
            elif role not in admitted(route):
                assert status == 403 and ("ROLE_REQUIRED" in text or route.method == "HEAD"), (route, role, text)
            elif route.method in ("GET", "HEAD") and route.pattern != "admin/":
                assert status == (302 if route.name in _REDIRECTS else 200), (route, role, text[-600:])
            else:
                assert status not in (401, 403) and status < 500, (route, role, text[-600:])


def _without_particulars(answer):
    """Ids, hashes, times and form tokens differ between any two answers."""
    return answer[0], re.sub(r"[0-9A-Za-z]{64,}|[0-9a-f-]*[0-9][0-9a-f-]*|\b[a-f]{8,}\b", "#", answer[1])


def _made_up(known):
    """The same shapes, naming nothing."""
    other = str.maketrans("0123456789abcdef", "123456789abcdef0")
    text = json.dumps(known).replace(REAL, "<tag>")
    text = re.sub(r"[0-9a-f]{8}[0-9a-f-]{24,}", lambda found: found[0].translate(other), text)
    return json.loads(text.replace("<tag>", UNREAL)) | {"job": 10**6, "rows": dict.fromkeys(known["rows"], 10**6)}


@pytest.mark.parametrize("outsider", ["token", "member"])
def test_another_project_answers_as_one_that_does_not_exist(known, data_dir, outsider):
    new_project(data_dir, "other")
    client = with_token("other", "maintainer") if outsider == "token" else logged_in("maintainer", "other")
    for route in guarded():
        if "<str:project>" in route.pattern and (outsider == "member" or not route.is_page):
            real, unreal = (ask(client, route, *next(requests_for(route, name, known))) for name in (REAL, UNREAL))
            assert real[0] in (404, 405), route
            assert _without_particulars(real) == _without_particulars(unreal), route


@pytest.mark.parametrize("outsider", ["token", "member"])
def test_another_projects_digests_ids_and_names_reveal_nothing_and_cannot_be_cited(known, data_dir, outsider):
    """Two maintainers do the same in their own projects: one with what is real, and one with what is made up."""
    from cas.models import Holding

    made_up, sides = _made_up(known), []
    made_up["manifest"] = _sealed(made_up["manifest"])
    for name, things in (("ee01", known), ("ee02", made_up)):
        new_project(data_dir, name).start_run(agent="a", run_id="own")
        client = with_token(name, "maintainer") if outsider == "token" else logged_in("maintainer", name)
        sides.append((client, name, things))
    before = sd.connect(data_dir, project=REAL).refs()
    for route in (route for route in guarded() if route.is_page == (outsider == "member")):
        for own_run in (None, "own") if route.method == "POST" and route.name != "FinishRun" else (None,):
            real, unreal = (
                [ask(client, route, *request) for request in requests_for(route, name, things, own_run)]
                for client, name, things in sides
            )
            assert not [text for status, text in real if CANARY in text or status >= 500], route
            assert list(map(_without_particulars, real)) == list(map(_without_particulars, unreal)), route
    cited = [known[name]["digest"] for name in known if isinstance(known[name], dict) and "digest" in known[name]]
    holders = Holding.objects.filter(object__digest__in=cited).values_list("project__name", flat=True)
    assert set(holders) == {REAL}
    owner = sd.connect(data_dir, project=REAL)
    assert (owner.refs(), owner.get_job(known["job"]).status) == (before, "queued")


def _sealed(manifest):
    from sciencediscovery.exchange.bundles import manifests

    return manifests.build(manifests.check(manifest)[1])


@pytest.mark.parametrize(
    "odd", ["9" * 30, "-1", "%00", "%FF%0A", "%25ED%25A0%2580@" + "9" * 5_000, "%3Cb%3E%22'"], ids=lambda odd: odd[:20]
)
def test_an_odd_value_anywhere_in_an_address_or_form_is_no_failure_and_stays_text(known, odd):
    client, form = logged_in(), "application/x-www-form-urlencoded"
    fields = "page before at attempt from only sort q kind prefix name a b cursor run days digest project"
    fields += " o p e all closed rights role role__exact kind__exact status__exact _popup _facets"
    fields += " username artifact form_id"
    everything = "&".join(f"{name}={odd}" for name in fields.split())
    # Each form again with only one odd field, so that the value gets past the checks of the others.
    valid = f"name=new&username={CANARY}&project={REAL}&role=reader"
    bodies = [everything, *(f"{valid}&{name}={odd}" for name in ("name", "username", "project", "days", "run"))]
    for route in (route for route in guarded() if route.is_page and route.name != "delete"):
        url = next(requests_for(route, REAL, known))[0].partition("?")[0]
        parts = url.split("/")
        places = [at for at, part in enumerate(route.pattern.split("/"), 1) if "<" in part and "project" not in part]
        if route.method == "GET":
            urls = [f"{url}?{everything}", *("/".join([*parts[:at], odd, *parts[at + 1 :]]) for at in places)]
            answers = map(client.get, urls)
        else:
            answers = [client.post(url, body, form) for body in (bodies if route.name.endswith("_add") else bodies[:1])]
        for answer in answers:
            assert answer.status_code < 500 and b"<b>\"'" not in answer.getvalue(), route
