"""Comparing and searching a project's runs."""

from sciencediscovery.sdk.backend import Connected


class Inspection(Connected):
    pass
