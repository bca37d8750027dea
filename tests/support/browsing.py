"""Fixtures for pages: `visit` asks Django in this process, and `tab` drives Chromium against gunicorn."""

import html
import re
import uuid
from contextlib import contextmanager

import pytest
from django.test import Client

from tests.support.helpers import program

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page[page.index("<main") :])).split())


def logged_in(role="admin", project="default"):
    """A client for a new user of the connected store: an admin, an operator, or a member with `role`."""
    from django.contrib.auth.models import Permission, User

    from sciencediscovery.access import accounts

    # The rows are written directly, so that the operators' log holds only what the test itself does.
    user = User(username=f"{role}-{uuid.uuid4().hex[:6]}", is_staff=True, is_superuser=role == "admin")
    User.objects.bulk_create([user])
    if role == "operator":
        user.user_permissions.add(Permission.objects.get(codename="operate"))
    elif role != "admin":
        user.membership_set.create(project=accounts.get_project(project), role=role)
    client = Client(headers={"host": "localhost"})
    client.force_login(user)
    return client


@pytest.fixture
def visit(orm):
    """`visit("runs/")` is the HTML of /admin/p/default/runs/ in the store of `local`, as an admin or as `client`."""
    admin = logged_in()

    def get(path, status=200, client=admin, **query):
        response = client.get(path if path.startswith("/") else f"/admin/p/default/{path}", query)
        assert response.status_code == status, response.getvalue().decode()[-2000:]
        return response.getvalue().decode()

    get.client = admin
    return get


@contextmanager
def chromium_tab(url, **options):
    """A laptop's browser. Script errors and policy violations are collected in `tab.complaints`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        tab = browser.new_page(base_url=url, **{"viewport": {"width": 1366, "height": 768}, **options})
        tab.complaints = []
        tab.on("pageerror", lambda error: tab.complaints.append(str(error)))
        tab.on("console", lambda line: line.type == "error" and tab.complaints.append(line.text))
        yield tab
        browser.close()


def log_in(tab, name, password):
    tab.goto("/admin/")
    tab.get_by_label("Username").fill(name)
    tab.get_by_label("Password").fill(password)
    tab.get_by_role("button", name="Log in").click()
    tab.wait_for_url("**/admin/")


@pytest.fixture
def tab(server, remote, project_name):
    """Chromium, logged in as a maintainer of the project of `remote`."""
    from sciencediscovery.access import accounts

    def join():
        password = accounts.create_user(project_name)
        accounts.set_role(project_name, accounts.get_project(project_name), "maintainer")
        return password

    password = server.store.run(join)
    with chromium_tab(server.url) as opened:
        log_in(opened, project_name, password)
        yield opened
