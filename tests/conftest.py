import os
import shutil
import uuid

import pytest
from hypothesis import HealthCheck, settings

import sciencediscovery as sd
from sciencediscovery.store.opening import Store
from tests.support.harness import Cli, Server
from tests.support.services import Services

pytest_plugins = ["tests.support.browsing"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="Run the big cases at full size.")
    parser.addoption("--cluster", action="store_true", help="Put the fixtures' stores in PostgreSQL and S3.")


def pytest_configure(config):
    config.addinivalue_line("markers", "local_files: looks at a data directory's files, so --cluster leaves it out")


def pytest_collection_modifyitems(config, items):
    """With --cluster, only the tests that it changes are run."""
    if config.getoption("--cluster"):
        items[:] = [item for item in items if _uses_a_store(item) and not item.get_closest_marker("local_files")]


def _uses_a_store(item):
    return {"data_dir", "server", "project"}.intersection(item.fixturenames)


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
    store = Store(tmp_path_factory.mktemp("empty") / "store")
    store.close()
    return store.data_dir


@pytest.fixture(scope="session")
def services(_isolated):
    """PostgreSQL and an S3 server. A test that stops one must start it again."""
    with Services(synced=False) as running:  # Killing a process loses no unsynced write.
        yield running


@pytest.fixture(scope="session")
def empty_shared_store(services, tmp_path_factory):
    store = services.new_store(tmp_path_factory.mktemp("empty"))
    Store(store.scratch).close()
    return store


@pytest.fixture
def shared_store(services, empty_shared_store, tmp_path):
    """A store in PostgreSQL and S3. Its `scratch` serves wherever a data directory is wanted."""
    store = services.new_store(tmp_path / "scratch", empty_shared_store)
    yield store
    store.drop()


@pytest.fixture
def data_dir(tmp_path, empty_store, request):
    if request.config.getoption("--cluster"):
        return request.getfixturevalue("shared_store").scratch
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

    with local.backend.store.connected():
        yield Project.objects.get(name="default")


@pytest.fixture
def cli(data_dir):
    return Cli(data_dir=data_dir)


@pytest.fixture(scope="session")
def server(tmp_path_factory, empty_store, request):
    """Shared by all tests, each in its own project. A test that damages objects must make them unique."""
    folder = tmp_path_factory.mktemp("server") / "store"
    if request.config.getoption("--cluster"):
        request.getfixturevalue("services").new_store(folder)
    else:
        shutil.copytree(empty_store, folder)
    with Server(folder) as running:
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
