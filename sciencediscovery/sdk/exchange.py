"""Exporting and importing runs."""

from sciencediscovery.sdk.backend import Connected


class Exchange(Connected):
    pass
