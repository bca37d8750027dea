"""The search and compare pages."""

from sciencediscovery.search.admin import compare, search

__all__ = ["compare", "search"]
