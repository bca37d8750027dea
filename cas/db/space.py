"""The room on the current store's disk. PostgreSQL and a bucket look after their own, so there these do nothing."""

from django.db import connections, transaction

from cas.db.sqlite.reserve import Reserve, no_room_at_all


def check_room() -> None:
    """Refuse if the disk is too full to add anything to the store."""
    if reserve := _reserve():
        reserve.check_room()


def check_room_for_jobs() -> None:
    """Refuse if the disk is so full that no worker can claim or end a job."""
    if (reserve := _reserve()) and reserve.is_spent():
        raise no_room_at_all()


def has_room_for(size: int) -> bool:
    """Whether a transaction that uses the reserve can write this much."""
    reserve = _reserve()
    return reserve is None or reserve.room() >= size


def keep_reserve() -> None:
    """Keep the open transaction from using the reserve."""
    if reserve := _reserve():
        reserve.keep()


def restore_reserve() -> None:
    """Create or fill the reserve, as far as the disk allows."""
    if (reserve := _reserve()) and reserve.can_grow():
        with transaction.atomic():  # For the write lock.
            reserve.take_back()


def _reserve() -> Reserve | None:
    return getattr(connections["default"], "reserve", None)
