"""Verifying, deleting and collecting."""

from sciencediscovery.sdk.backend import Connected


class Maintenance(Connected):
    pass
