"""Projects, objects and who holds what. `docs/architecture.md` gives the invariants."""

from django.core.validators import RegexValidator
from django.db import models
from django.db.models.functions import Now

from cas.db.fields import QueriedJSONField

PROJECT_NAME = r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,99}"


class Installation(models.Model):
    """A single row with the store's id and Django's secret key, so that all servers of a store agree on them."""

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
    """Says that the blob store has the bytes of this pool and digest, unless they are quarantined."""

    class State(models.TextChoices):
        STORED = "stored"
        QUARANTINED = "quarantined"

    pool = models.CharField(max_length=11)
    digest = models.CharField(max_length=71)
    size = models.PositiveBigIntegerField()
    state = models.CharField(max_length=11, choices=State, default=State.STORED)
    key = models.CharField(
        max_length=255, blank=True, db_default="", help_text="Where the bytes are, if the address does not say."
    )

    class Meta:
        constraints = (models.UniqueConstraint(fields=["digest", "pool"], name="one_object_per_address"),)
        indexes = (models.Index(fields=["state"], condition=models.Q(state="quarantined"), name="lost_objects"),)

    def __str__(self) -> str:
        return f"{self.pool}/{self.digest}"


class Upload(models.Model):
    """A key in a bucket that has no `Object`: a writer is still uploading it, or it is waiting to be deleted."""

    batch = models.CharField(max_length=32, blank=True, db_index=True, help_text="Empty once no writer wants it.")
    key = models.CharField(max_length=255, db_index=True)
    digest = models.CharField(max_length=71)
    size = models.PositiveBigIntegerField()
    created_at = models.DateTimeField(db_default=Now())

    def __str__(self) -> str:
        return self.key


class Holding(models.Model):
    """A project's right to read and cite an object.

    A project that holds a record also holds its dependencies, and their holdings have lower ids.
    """

    project = models.ForeignKey(Project, models.PROTECT, db_index=False)
    object = models.ForeignKey(Object, models.PROTECT, db_index=False)
    is_record = models.BooleanField()
    # Negative if a root of it was deleted at that time. See `holdings.delete_roots`.
    leased_until = models.BigIntegerField(help_text="Unix time. Until then, collection spares it even without a root.")

    class Meta:
        constraints = (models.UniqueConstraint(fields=["object", "project", "is_record"], name="held_once"),)
        indexes = (models.Index(fields=["project", "id"], name="holdings_in_order"),)

    def __str__(self) -> str:
        return f"holding {self.pk}"


class Pin(models.Model):
    """A root for something that a user stored directly."""

    holding = models.OneToOneField(Holding, models.PROTECT, primary_key=True)

    def __str__(self) -> str:
        return f"pin of holding {self.pk}"


class Job(models.Model):
    """Long work that any worker may take up. `cas.jobs` moves it from status to status."""

    class Kind(models.TextChoices):
        VERIFY = "verify"
        GC = "gc", "Collection"

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    key = models.CharField(max_length=300, unique=True, help_text="Makes a repeated request find the same job.")
    kind = models.CharField(max_length=6, choices=Kind)
    project = models.ForeignKey(Project, models.CASCADE, null=True, blank=True, help_text="None for the whole store.")
    options = models.JSONField(default=dict)
    requested_by = models.CharField(max_length=200)
    status = models.CharField(max_length=9, choices=Status, default=Status.QUEUED, db_index=True)
    attempts = models.PositiveIntegerField(default=0, help_text="Raised by each claim, which shuts out earlier ones.")
    cursor = models.BigIntegerField(default=0, help_text="Where the next attempt goes on.")
    done = models.PositiveBigIntegerField(default=0)
    total = models.PositiveBigIntegerField(default=0, help_text="0 while it is not known.")
    result = QueriedJSONField(null=True, blank=True)
    error_code = models.CharField(max_length=50, blank=True)
    error = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    started_at = models.DateTimeField(null=True, blank=True)
    heartbeat_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return f"{self.kind} job {self.pk}"


class CorruptionReport(models.Model):
    """Damage to one object. The report outlives the object. The runs that it affects are worked out on demand."""

    class Status(models.TextChoices):
        OPEN = "open"
        QUARANTINED = "quarantined"
        CLOSED = "closed"

    pool = models.CharField(max_length=11)
    digest = models.CharField(max_length=71, db_index=True)
    size = models.PositiveBigIntegerField()
    fault = models.CharField(max_length=20)
    detail = models.TextField()
    status = models.CharField(max_length=11, choices=Status, default=Status.OPEN)
    found_by = models.CharField(max_length=200)
    found_at = models.DateTimeField(auto_now_add=True)
    closed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=["digest", "pool"], condition=~models.Q(status="closed"), name="one_open_report_per_address"
            ),
        )

    def __str__(self) -> str:
        return f"{self.fault}: {self.pool}/{self.digest}"


class OperatorLogEntry(models.Model):
    """Who deleted, quarantined or changed access to what. The project is a name, so that the entry outlives it."""

    key = models.CharField(max_length=300, blank=True, db_index=True, help_text="Lets a repeated request be known.")
    action = models.CharField(max_length=30)
    actor = models.CharField(max_length=200)
    project_name = models.CharField(max_length=100, blank=True)
    subject = models.CharField(max_length=2048)
    details = models.JSONField(default=dict)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        db_table = "cas_auditentry"
        verbose_name = "audit log entry"  # What users know it as.
        verbose_name_plural = "audit log entries"

    def __str__(self) -> str:
        return f"{self.actor}: {self.action} {self.subject}"
