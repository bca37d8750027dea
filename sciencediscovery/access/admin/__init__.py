"""Projects, their members and tokens, and users. Maintainers manage their own projects, and admins everything."""

from sciencediscovery.access.admin import members, projects, tokens, users

__all__ = ["members", "projects", "tokens", "users"]
