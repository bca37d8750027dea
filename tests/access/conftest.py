import pytest


@pytest.fixture
def accounts(orm, settings):
    """The services, in the store of `visit`, with quick password hashing."""
    from sciencediscovery.access import accounts

    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    return accounts
