"""Scores for runs and turns."""

from sciencediscovery.sdk.backend import Connected


class Evaluating(Connected):
    pass
