"""`sd.connect`, and the `Project` that it returns."""

import os

from sciencediscovery import config
from sciencediscovery.sdk.embedded import EmbeddedBackend
from sciencediscovery.sdk.methods.catalog import Catalog
from sciencediscovery.sdk.methods.evaluations import Evaluations
from sciencediscovery.sdk.methods.exchange import Exchange
from sciencediscovery.sdk.methods.inspection import Inspection
from sciencediscovery.sdk.methods.maintenance import Maintenance
from sciencediscovery.sdk.methods.objects import Objects
from sciencediscovery.sdk.methods.runs import Runs
from versioning.payloads.known_secrets import KnownSecrets


class Project(Objects, Runs, Catalog, Inspection, Exchange, Evaluations, Maintenance):
    """A project of a store, with its runs, artifacts and objects. `sd.connect` returns one."""


def connect(
    location: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    project: str | None = None,
    retry_seconds: float = 60,
    create: bool = True,
) -> Project:
    """Open a project. `location` is a server's URL, or the path of a data directory.

    If you leave out `location`, `token` or `project`, it comes from the `SCIENCEDISCOVERY_*` environment variables.
    A request that a server does not answer is retried for `retry_seconds`.
    A data directory that holds no store gets one on first use. With `create=False`, that is `STORE_NOT_FOUND`.
    """
    location = location or config.setting("URL")
    token = (token or config.setting("TOKEN") or "").strip()
    name = project or config.setting("PROJECT")
    connected = Project()
    connected.secrets = {"SCIENCEDISCOVERY_TOKEN": token} if token else {}
    connected.known_secrets = KnownSecrets()
    if isinstance(location, str) and ("://" in location or config.looks_like_address(location)):
        from sciencediscovery.sdk.remote import RemoteBackend  # httpx is slow to import

        connected.data_dir = None
        connected.backend = RemoteBackend(location, token, name, retry_seconds)
    else:
        connected.data_dir = config.data_directory(location)
        connected.backend = EmbeddedBackend(connected.data_dir, name or config.DEFAULT_PROJECT, create=create)
    return connected
