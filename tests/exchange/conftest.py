import shutil

import pytest

import sciencediscovery as sd


@pytest.fixture
def elsewhere(tmp_path, empty_store):
    """A second store, to import into."""
    return sd.connect(shutil.copytree(empty_store, tmp_path / "elsewhere"))
