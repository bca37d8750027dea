import httpx
import pytest

from tests.support.forms import fields_of


@pytest.fixture
def accounts(orm, settings):
    """The services, in the store of `visit`, with quick password hashing."""
    from sciencediscovery.access import accounts

    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    return accounts


@pytest.fixture(scope="session")
def admin_cookies(server):
    """Those of an admin who has logged in to `server`."""
    from sciencediscovery.access import accounts

    password = server.store.run(lambda: accounts.create_user("root", admin=True))
    with httpx.Client(base_url=server.url, timeout=120) as client:
        client.post(
            "/admin/login/", data=fields_of(client.get("/admin/login/").text, username="root", password=password)
        )
        return dict(client.cookies)
