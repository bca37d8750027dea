"""The files that a checkpoint keeps."""

import subprocess
import sys

from sciencediscovery.langgraph import Checkpointer
from tests.support.graphs import agent, say, thread
from tests.support.helpers import listing, write_files


def test_a_busy_file_costs_a_checkpoint_only_itself(local, work, tmp_path):
    write_files(work, {"result.csv": "1", "job 1.log": "still"})
    log = work / "job [1].log"
    with open(log, "wb") as file:
        file.truncate(30 << 20)  # Too long to hash between two writes.
    script = (
        "import sys\nwith open(sys.argv[1], 'r+b', 0) as f:\n print(flush=True)\n while True: f.seek(0); f.write(b'x')"
    )
    saver = Checkpointer(local, workspace=work)
    with subprocess.Popen([sys.executable, "-c", script, log], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            say(agent(saver), "What is in A3?")
        finally:
            writer.kill()
    assert saver.restore_workspace(thread("t"), tmp_path / "back") == [r"/job\ \[1\].log"]
    assert set(listing(tmp_path / "back")) == {b"result.csv", b"job 1.log"}
    assert any("job [1].log" in note.detail for note in local.read_turn("t", 3).fidelity)
