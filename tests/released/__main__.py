import os
import tarfile
import tempfile
from pathlib import Path

import sciencediscovery as sd
from sciencediscovery.langgraph import Checkpointer
from tests.released.story import THREAD, VALUES, graph
from tests.support.helpers import chat_turn, write_files


def tell(project, work):
    write_files(work, {"data/samples.csv": "site,value\ninlet,2.5\n"})
    (work / "link").symlink_to("data/samples.csv")
    project.artifacts.declare("data/samples.csv", workspace=work, origin="uploaded")
    project.move_ref("notes/latest", project.put_record("Note", {"about": project.put(b"pinned")}), expected=None)
    with project.start_run(
        "analyst", workspace=work, behavior={"model": "m"}, session="s", run_id="main", harness=[]
    ) as run:
        messages = [{"role": "user", "content": "Count the nitrate samples."}]
        for number in range(5):
            chat_turn(run, messages, f"step {number} " * 50, f"result {number} " * 500)
        with run.turn({"model": "m", "messages": messages}) as turn:
            turn.retry(error="timed out")
            turn.model_result("Counting.")
            turn.state["values"] = VALUES
            turn.execute("wc -l < data/samples.csv > count.txt", inputs=["data/samples.csv"], echo=False)
            turn.declare_artifact("count.txt")
            with run.subagent("checker", run_id="child", harness=[]) as child:
                chat_turn(child, [])
    with project.fork("main", 1, fork_id="fork", harness=[]) as fork:
        chat_turn(fork, fork.messages, "another way")
    project.evaluate("main", "accuracy", 0.5, evaluator="checker")
    project.audit.record("mcp-call", source_id="s", tool_id="t", request={"query": "nitrate"})
    graph(Checkpointer(project)).invoke({"notes": ["first"]}, THREAD)
    project.search("nitrate"), project.verify()


def add_people():
    from sciencediscovery.access import accounts

    accounts.create_user("reader")
    accounts.set_role("reader", accounts.get_project("default"), "reader")
    accounts.revoke_token(accounts.create_token(accounts.get_project("default"), "writer"))


os.environ.clear()  # An execution records its environment, and the archive must hold nothing of this machine.
os.environ["PATH"] = os.defpath
with tempfile.TemporaryDirectory(prefix="release-") as scratch:
    project = sd.connect(Path(scratch, "store"))
    tell(project, Path(scratch, "work"))
    project.backend.store.run(add_people)
    project.backend.store.close()
    with tarfile.open(Path(__file__).parent / f"{sd.__version__}.tar.xz", "x:xz") as archive:
        archive.add(project.data_dir, "store", filter=lambda member: None if "/staging/" in member.name else member)
