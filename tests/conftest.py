import os
import shutil
import uuid

import pytest
from hypothesis import HealthCheck, settings

import sciencediscovery as sd
from sciencediscovery.site import Site
from tests.harness import Cli, Server

pytest_plugins = ["tests.browsing"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="Run the big cases at full size.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Under CI a skip fails. {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def scale(request):
    """`scale(small, full)` is `full` under `make stress`."""
    return lambda small, full: full if request.config.getoption("--stress") else small


@pytest.fixture(scope="session", autouse=True)
def _isolated(django_db_blocker, tmp_path_factory):
    """Tests use real stores in temporary folders, never the developer's own."""
    with pytest.MonkeyPatch.context() as patch, django_db_blocker.unblock():
        for name in [name for name in os.environ if name.startswith("SCIENCEDISCOVERY_")]:
            patch.delenv(name)
        for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory, _isolated):
    """Migrated once, to be copied."""
    site = Site(tmp_path_factory.mktemp("empty") / "store")
    site.close()
    return site.data_dir


@pytest.fixture
def data_dir(tmp_path, empty_store):
    return shutil.copytree(empty_store, tmp_path / "store")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def local(data_dir):
    """An embedded project in a store of its own."""
    return sd.connect(data_dir)


@pytest.fixture
def orm(local):
    """The `default` project's row, with the store of `local` as this thread's database."""
    from cas.models import Project

    with local.backend.site.connected():
        yield Project.objects.get(name="default")


@pytest.fixture
def cli(data_dir):
    return Cli(data_dir=data_dir)


@pytest.fixture(scope="session")
def server(tmp_path_factory, empty_store):
    """Shared by all tests, each in its own project. A test that damages objects must make them unique."""
    with Server(shutil.copytree(empty_store, tmp_path_factory.mktemp("server") / "store")) as running:
        yield running


@pytest.fixture
def project_name():
    return f"p{uuid.uuid4().hex[:12]}"


@pytest.fixture
def remote(server, project_name):
    return server.connect(project_name)


@pytest.fixture
def http(server, project_name):
    """Plain HTTP into the project of `remote`."""
    with server.http(project_name) as client:
        yield client


@pytest.fixture(params=["local", "remote"])
def project(request):
    """The contract suite: a test that takes this runs embedded, and again against gunicorn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def store_dir(project, request):
    """The data directory behind `project`."""
    return project.data_dir or request.getfixturevalue("server").data_dir
