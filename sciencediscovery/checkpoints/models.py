"""LangGraph's threads. Checkpoints and writes are roots.

A thread is also recorded as ordinary runs, which are said to *show* it. Those runs have refs of their own, so one can
be deleted without harming the thread.
"""

from django.db import models

from cas.db.fields import RefField
from cas.models import Holding, Project
from cas.references import StateRef
from versioning.models import Run


class Namespace(models.Model):
    """The graph of a thread, or one of its subgraphs. Names are indexed by hash, since they may be long."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    thread = models.TextField()
    name = models.TextField()
    thread_hash = models.CharField(max_length=64)
    name_hash = models.CharField(max_length=64)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["project", "thread_hash", "name_hash"], name="one_namespace"),)

    def __str__(self) -> str:
        return f"{self.thread} {self.name}"


class ThreadRun(models.Model):
    """A run that was opened to show a namespace. Deleting a thread deletes these runs, and no others."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")
    namespace = models.ForeignKey(Namespace, models.CASCADE)

    def __str__(self) -> str:
        return f"run {self.pk}"


class Checkpoint(models.Model):
    """`name` is LangGraph's id for the checkpoint, and `parent` its parent's. `invocation` is LangGraph's `run_id`."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False, related_name="+")
    namespace = models.ForeignKey(Namespace, models.CASCADE, db_index=False)
    name = models.CharField(max_length=200)
    parent = models.CharField(max_length=200, blank=True)
    invocation = models.TextField(blank=True)
    record = RefField[StateRef]()
    holding = models.ForeignKey(Holding, models.PROTECT, related_name="+")
    valued = models.TextField(help_text="The channels that have a value, as a JSON list.")
    replayed = models.TextField(help_text="The channels that need the writes of ancestors, as a JSON list.")
    is_deleted = models.BooleanField(default=False, help_text="Kept only for a descendant that replays its writes.")
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="+")
    turns = models.PositiveIntegerField(default=0, help_text="How many turns of `run` lead up to this checkpoint.")

    class Meta:
        constraints = (models.UniqueConstraint(fields=["namespace", "name"], name="one_checkpoint_per_id"),)
        indexes = (
            models.Index(fields=["project", "name"], name="checkpoints_by_age"),
            models.Index(fields=["project", "invocation"], name="checkpoints_by_invocation"),
        )

    def __str__(self) -> str:
        return self.name


class Writes(models.Model):
    """What one task wrote. `checkpoint` is a name and no foreign key, since the checkpoint may be stored later."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="+")
    namespace = models.ForeignKey(Namespace, models.CASCADE, db_index=False)
    checkpoint = models.CharField(max_length=200)
    record = RefField[StateRef]()
    holding = models.ForeignKey(Holding, models.PROTECT, related_name="+")
    error = models.TextField(blank=True)

    class Meta:
        indexes = (models.Index(fields=["namespace", "checkpoint"], name="writes_by_checkpoint"),)

    def __str__(self) -> str:
        return f"writes after {self.checkpoint}"
