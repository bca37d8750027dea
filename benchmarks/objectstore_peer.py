"""disk-objectstore has no trees, so this gives it the least that a snapshot needs."""

import json
import os
import shutil
import sys
from pathlib import Path


def run(verb, store, folder=None):
    from disk_objectstore import Container

    container, index = Container(Path(store, "objects")), Path(store, "index.json")
    if verb == "init":
        container.init_container()
    elif verb == "snapshot":
        keys = {}
        for path in (os.path.join(parent, name) for parent, _folders, names in os.walk(folder) for name in names):
            with open(path, "rb") as file:
                keys[os.path.relpath(path, folder)] = container.add_streamed_object(file)
        index.write_text(json.dumps(keys))
    elif verb == "restore":
        for name, key in json.loads(index.read_text()).items():
            os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
            with container.get_object_stream(key) as source, open(path, "wb") as file:
                shutil.copyfileobj(source, file)
    else:
        assert container.validate().is_valid()


if __name__ == "__main__":
    run(*sys.argv[1:])
