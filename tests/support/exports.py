"""Runs and transcripts to export and import, and ways to edit an OCI layout without breaking its digests."""

import gzip
import hashlib
import io
import json
import tarfile

from sciencediscovery.exchange.oci import layers
from tests.support.helpers import chat_turn, write_files

ASK = {"role": "user", "content": "Größe?"}
# The public transcripts, with the number of turns of each run in them.
PUBLIC = {
    "openai-responses-science-3runs.jsonl": [12, 17, 17],
    "openai-chat-swe-agent.traj": [11],
    "atif-v1.5-openhands.json": [2],
    "atif-v1.7-terminus2-continued/trajectory.json": [7],
    "atif-v1.7-embedded-image-offspec.json": [2],
}


def record(project, work, turns=3, **options):
    with project.start_run("analyst", workspace=work, session="s", behavior={"model": "m"}, **options) as run:
        messages = [{"role": "user", "content": "go"}]
        for turn in range(turns):
            write_files(work, {f"out/{turn}.csv": f"{run.id},{turn}"})
            chat_turn(run, messages, f"said {turn}", result=f"result {turn}")
    return run.id


def everything(project, run_id):
    """All that must be equal in two stores after a run has moved between them."""
    info = project.get_run(run_id)
    info.epoch = 0
    names = [name for name in project.refs() if name.split("/")[1] == run_id]
    return info, project.log(run_id), {name: project.ref_history(name) for name in names}, project.evaluations(run_id)


def add_blob(folder, content, media_type):
    digest = hashlib.sha256(content).hexdigest()
    (folder / "blobs/sha256" / digest).write_bytes(content)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}


def read_blob(folder, descriptor):
    return (folder / "blobs/sha256" / descriptor["digest"][7:]).read_bytes()


def repack(folder, change):
    """Let `change` edit the layer's files and the config, and give the result valid digests."""
    index = json.loads((folder / "index.json").read_bytes())
    manifest = json.loads(read_blob(folder, index["manifests"][0]))
    config = json.loads(read_blob(folder, manifest["config"]))
    with tarfile.open(fileobj=io.BytesIO(read_blob(folder, manifest["layers"][0]))) as layer:
        files = {member.name: layer.extractfile(member).read() for member in layer}
    change(files, config)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as layer:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            layer.addfile(member, io.BytesIO(content))
    manifest["layers"] = [add_blob(folder, gzip.compress(packed.getvalue()), layers.LAYER)]
    manifest["config"] = add_blob(folder, json.dumps(config).encode(), layers.CONFIG)
    index["manifests"] = [add_blob(folder, json.dumps(manifest).encode(), manifest["mediaType"])]
    (folder / "index.json").write_text(json.dumps(index))


def edit_contents(folder, change):
    """Let `change` edit the list of runs, and give the result valid digests."""

    def rewrite(files, config):
        contents = json.loads(files.pop(f"agent-state/blobs/sha256/{config['contents']['digest'][7:]}"))
        change(contents["runs"])
        text = json.dumps(contents).encode()
        files[f"agent-state/blobs/sha256/{hashlib.sha256(text).hexdigest()}"] = text
        config["contents"] |= {"digest": f"sha256:{hashlib.sha256(text).hexdigest()}", "size": len(text)}
        config["bytes"] += len(text)

    repack(folder, rewrite)
