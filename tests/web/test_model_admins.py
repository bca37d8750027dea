"""What holds for every ModelAdmin. `tests/access/test_every_route.py` checks who may open each of their pages."""

import pytest
from django.contrib import admin
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext

from tests.support.browsing import logged_in, text_of

LISTS = "projects users access/tokens access/members maintenance/jobs maintenance/damage maintenance/log".split()  # noqa: SIM905


def add_rows(project, numbers):
    from django.contrib.auth.models import User

    from cas.models import CorruptionReport, Job, OperatorLogEntry, Project
    from sciencediscovery.access.models import Membership, Token

    users = User.objects.bulk_create(User(username=f"user-{n:04}") for n in numbers)
    Project.objects.bulk_create(Project(name=f"project-{n}") for n in numbers)
    Membership.objects.bulk_create(Membership(user=user, project=project, role="reader") for user in users)
    Token.objects.bulk_create(Token(prefix=n, secret_hash=n, project=project, role="reader") for n in numbers)
    Job.objects.bulk_create(Job(key=n, kind="verify", project=project, status="succeeded") for n in numbers)
    CorruptionReport.objects.bulk_create(CorruptionReport(pool="data", digest=n, size=1) for n in numbers)
    OperatorLogEntry.objects.bulk_create(OperatorLogEntry(project_name=project.name, subject=n) for n in numbers)


@pytest.mark.parametrize("role", ["admin", "maintainer"])
def test_a_list_makes_as_many_queries_for_a_thousand_rows_as_for_two(visit, orm, role):
    client = logged_in(role)

    def count_queries(name):
        with CaptureQueriesContext(connection) as queries:
            visit(f"/admin/{name}/", client=client)
        return len(queries)

    allowed = [name for name in LISTS if role == "admin" or name != "users"]
    add_rows(orm, range(2))
    few = {name: count_queries(name) for name in allowed}
    add_rows(orm, range(2, 1_000))
    assert {name: count_queries(name) for name in allowed} == few


def test_a_list_is_searched_sorted_and_paged(visit, orm):
    add_rows(orm, range(120))
    assert "user-0119" not in visit("/admin/users/")
    assert "user-0119" in visit("/admin/users/", page=99) and "user-0119" in visit("/admin/users/", o="-0")
    found = visit("/admin/users/", q="user-0007")
    assert "user-0007" in found and "user-0008" not in found
    visit("/admin/users/", q="a " * 2_000)


def test_a_list_cannot_be_filtered_by_a_column_that_it_does_not_offer(visit, orm):
    add_rows(orm, range(2))
    maintainer = logged_in("maintainer")
    for name, lookups in {
        "access/tokens": ["secret_hash__startswith", "secret_hash", "project__membership__user__password__gt"],
        "access/members": ["user__password__startswith", "user__is_superuser", "user"],
        "maintenance/jobs": ["key__startswith"],
    }.items():
        whole = text_of(visit(f"/admin/{name}/", client=maintainer))
        for lookup in lookups:
            assert text_of(visit(f"/admin/{name}/", client=maintainer, **{lookup: "1"})) == whole


def test_a_lone_surrogate_in_a_form_is_refused(visit):
    body = b'--b\r\nContent-Disposition: form-data; name="name"\r\n\r\n+2AA-\r\n--b--\r\n'
    answer = visit.client.generic(
        "POST", "/admin/projects/add/", body, "multipart/form-data; boundary=b; charset=utf-7"
    )
    assert answer.status_code == 400 and "INVALID_REQUEST" in answer.text


def test_an_outage_is_our_error_page(visit):
    def fail_on_tokens(execute, sql, *rest):
        if "access_token" in sql:
            raise OperationalError("disk I/O error")
        return execute(sql, *rest)

    with connection.execute_wrapper(fail_on_tokens):
        assert "DATABASE_UNAVAILABLE" in visit("/admin/access/tokens/", 503)


def test_a_plain_model_admin_is_never_served(orm):
    from django.contrib.auth.models import Group

    from sciencediscovery.web.pages.site import BrowserSite

    assert not admin.site.is_registered(Group)
    site = BrowserSite(name="other")
    site.register(Group)
    with pytest.raises(ImproperlyConfigured, match="would ignore roles"):
        site.get_urls()


def test_django_keeps_no_history_of_its_own(visit):
    from django.contrib.admin.models import LogEntry

    with CaptureQueriesContext(connection) as queries:
        assert visit.client.post("/admin/projects/add/", {"name": "other"}).status_code == 302
    assert not [query for query in queries if LogEntry._meta.db_table in query["sql"]]
