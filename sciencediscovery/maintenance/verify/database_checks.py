"""Checking the store's database itself."""

from django.apps import apps
from django.db import connection, transaction
from django.db.models import Exists, ForeignKey, OuterRef, Q

from cas.db import sql
from cas.db.errors import database_damaged
from cas.db.sqlite import integrity
from cas.jobs import Progress
from cas.models import Job


def check_database(progress: Progress, *, quick: bool) -> None:
    """Raises `DATABASE_DAMAGED`. Writers are not held up."""
    if connection.vendor == "sqlite":
        uri = integrity.read_only_uri(connection.settings_dict["NAME"])
        integrity.check(uri, quick=quick, must_stop=progress.must_stop)
    elif not quick:
        _check_postgres(progress)
    progress.advance()  # Raises if the check was stopped before its end.


def is_known_damaged() -> bool:
    """Whether a verify has found the database damaged, and no full verify of the store has passed since."""
    found_damage = Q(error_code="DATABASE_DAMAGED")
    passed = Q(status=Job.Status.SUCCEEDED, project=None, options={})
    verdicts = Job.objects.filter(found_damage | passed, kind=Job.Kind.VERIFY).order_by("pk")
    return bool(verdicts.values_list("error_code", flat=True).last())


def refuse_known_damage() -> None:
    if is_known_damaged():
        raise database_damaged("a verify has found that")


def _check_postgres(progress: Progress) -> None:
    """Read every table, which fails on an invalid page, and look for rows that are referred to but gone.

    PostgreSQL takes a zeroed page for an empty one. Checking its indexes needs `amcheck`, and so a superuser.
    """
    for model in apps.get_models():
        if model._meta.app_config.name.startswith(("django.", "axes")):  # Not every process installs these.
            continue
        with transaction.atomic():
            # An index would still list the rows that its table has lost. The ORM cannot steer the planner.
            sql.query("SET LOCAL enable_indexscan = off; SET LOCAL enable_indexonlyscan = off")
            rows = model._meta.base_manager.all()
            rows.count()
            for field in model._meta.fields:
                if isinstance(field, ForeignKey):
                    parent = field.target_field.model._meta
                    referred_to = parent.base_manager.filter(pk=OuterRef(field.attname))
                    if rows.exclude(**{field.attname: None}).filter(~Exists(referred_to)).count():
                        raise database_damaged(
                            f"{parent.db_table} has lost a row that {model._meta.db_table} refers to"
                        )
        progress.advance()
