import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def fresh_dir(request, tmp_path):
    """A data directory that does not exist yet. With `postgres`, it stands for an empty database and prefix."""
    if request.param == "postgres":
        request.getfixturevalue("services").new_store(tmp_path / "fresh")
    return tmp_path / "fresh"
