"""The pages of artifacts and audit records."""

from artifacts.admin import artifacts

__all__ = ["artifacts"]
