"""Projects, objects and who holds what. `docs/architecture.md` gives the invariants."""

from django.core.validators import RegexValidator
from django.db import models

PROJECT_NAME = r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,99}"


class Installation(models.Model):
    """The one row that every server of a store shares."""

    store_id = models.CharField(max_length=32)
    secret_key = models.CharField(max_length=100)

    class Meta:
        constraints = (models.CheckConstraint(condition=models.Q(id=1), name="one_installation"),)

    def __str__(self) -> str:
        return self.store_id


class Project(models.Model):
    name = models.CharField(
        max_length=100,
        unique=True,
        validators=[RegexValidator(rf"^{PROJECT_NAME}\Z", "Use letters, digits, '_', '.' and '-'.")],
    )
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name


class Object(models.Model):
    """Durable bytes at an address, unless they are quarantined."""

    class State(models.TextChoices):
        STORED = "stored"
        QUARANTINED = "quarantined"

    pool = models.CharField(max_length=11)
    digest = models.CharField(max_length=71)
    size = models.PositiveBigIntegerField()
    state = models.CharField(max_length=11, choices=State, default=State.STORED)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["digest", "pool"], name="one_object_per_address"),)

    def __str__(self) -> str:
        return f"{self.pool}/{self.digest}"


class Holding(models.Model):
    """A project's right to read and cite an object. A held record's dependencies are held, under lower ids."""

    project = models.ForeignKey(Project, models.PROTECT)
    object = models.ForeignKey(Object, models.PROTECT, db_index=False)
    is_record = models.BooleanField()
    leased_until = models.BigIntegerField(help_text="Unix time. Until then, collection spares it even without a root.")

    class Meta:
        constraints = (models.UniqueConstraint(fields=["object", "project", "is_record"], name="held_once"),)

    def __str__(self) -> str:
        return f"holding {self.pk}"


class Pin(models.Model):
    """A root for something that a user stored directly."""

    holding = models.OneToOneField(Holding, models.PROTECT, primary_key=True)

    def __str__(self) -> str:
        return f"pin of holding {self.pk}"
