"""A project's artifacts, bundles, executions and audit records."""

from sciencediscovery.sdk.backend import Connected


class Catalog(Connected):
    pass
