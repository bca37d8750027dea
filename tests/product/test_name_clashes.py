import subprocess
import sys

import pytest

from tests.support.harness import environment


@pytest.mark.parametrize("name", ["cas", "versioning", "artifacts"])
def test_a_users_module_that_hides_ours_is_named_and_not_run(name, data_dir, work):
    (work / f"{name}.py").write_text("print('ran')")
    (work / "agent.py").write_text("import sciencediscovery as sd; sd.connect().runs()")
    done = subprocess.run(
        [sys.executable, work / "agent.py"], env=environment(data_dir=data_dir), capture_output=True, check=False
    )
    assert done.stdout == b""
    assert f"{work / name}.py hides" in done.stderr.decode()
