"""Changes to users that bypass `accounts`: Django's `createsuperuser` and `changepassword`, and its shell."""

from typing import Any

from django.contrib.auth.models import User
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from sciencediscovery.access import accounts
from sciencediscovery.access.changes import LOCAL, changing_access


@receiver(post_save, sender=User)
def user_saved(instance: Any, *, created: bool, update_fields: frozenset[str] | None, **_signal: Any) -> None:
    if update_fields == frozenset({"last_login"}):
        return
    with changing_access(LOCAL):
        if created:
            LOCAL.log("create user", instance.username, admin=instance.is_superuser, operator=False)
        elif instance._password is not None:  # noqa: SLF001 - Django keeps a new password here until it is saved.
            LOCAL.log("change password", instance.username)
        if not instance.is_active:
            accounts.end_sessions(instance)
        accounts.revoke_excess_tokens(instance.username)


@receiver(post_delete, sender=User)
def user_deleted(instance: User, **_signal: Any) -> None:
    """Their memberships and the tokens that they made are deleted with them."""
    LOCAL.log("delete user", instance.username)
