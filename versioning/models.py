"""Refs and evaluations are roots. Runs and turns are an index of what the records say, and keep nothing alive."""

from django.db import models

from cas.db.fields import RefField
from cas.models import Holding, Project
from cas.references import StateRef


class LiveRef(models.Model):
    """Where a ref points now. `RefEntry` has its history."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    name = models.CharField(max_length=2048)
    target = RefField[StateRef]()
    holding = models.ForeignKey(Holding, models.PROTECT)

    class Meta:
        verbose_name = "ref"
        constraints = (models.UniqueConstraint(fields=["project", "name"], name="one_ref_per_name"),)

    def __str__(self) -> str:
        return self.name


class RefEntry(models.Model):
    """One move of a ref. Entries are only ever added, or dropped with their ref."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    name = models.CharField(max_length=2048)
    target = RefField[StateRef]()
    holding = models.ForeignKey(Holding, models.PROTECT)
    created_at = models.DateTimeField()

    class Meta:
        indexes = (models.Index(fields=["project", "name", "id"], name="ref_history"),)

    def __str__(self) -> str:
        return f"{self.name} at {self.target.digest}"


class Run(models.Model):
    """`forked_from` is a fork's origin: the run that it branched off. `parent` is the run that began a subagent."""

    class Status(models.TextChoices):
        RUNNING = "running"
        COMPLETED = "completed"
        FAILED = "failed"

    project = models.ForeignKey(Project, models.CASCADE)
    name = models.CharField("id", max_length=200)
    agent = models.CharField(max_length=200)
    model = models.CharField(max_length=200, blank=True)
    session = models.CharField(max_length=200, blank=True)
    status = models.CharField(max_length=9, choices=Status, default=Status.RUNNING)
    error = models.TextField(blank=True)
    epoch = models.PositiveIntegerField(default=0, help_text="Raised by each resume, which shuts out earlier runners.")
    start = RefField[StateRef]()
    head = RefField[StateRef | None](
        null=True, help_text="The next step's parent. At first a fork's is the step it left."
    )
    turns = models.PositiveIntegerField(default=0, help_text="With those that a fork inherits.")
    first_turn = models.PositiveIntegerField(default=0, help_text="Turns before this one are rows of `forked_from`.")
    forked_from = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="forks")
    parent = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="subagents")
    input_tokens = models.PositiveBigIntegerField(default=0)
    output_tokens = models.PositiveBigIntegerField(default=0)
    started_at = models.DateTimeField()
    updated_at = models.DateTimeField()

    class Meta:
        constraints = (models.UniqueConstraint(fields=["project", "name"], name="one_run_per_id"),)
        indexes = (
            models.Index(fields=["project", "agent"], name="runs_by_agent"),
            models.Index(fields=["project", "session"], name="runs_by_session"),
            models.Index(fields=["project", "model"], name="runs_by_model"),
            models.Index(fields=["project", "status"], name="runs_by_status"),
        )

    def __str__(self) -> str:
        return self.name


class Turn(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="own_turns")
    turn = models.PositiveIntegerField()
    step = RefField[StateRef]()
    workspace = RefField[StateRef](help_text="The tree that the turn left.")
    said = models.TextField(help_text="The beginning of the model's reply.")
    tools = models.TextField(help_text="The name of each tool that returned a result, one a line.")
    tool_errors = models.PositiveIntegerField()
    attempts = models.PositiveIntegerField()
    messages_dropped = models.PositiveIntegerField(
        help_text="How many that the model saw last turn are gone: compaction."
    )
    subagents = models.PositiveIntegerField()
    files_added = models.PositiveIntegerField()
    files_changed = models.PositiveIntegerField()
    files_removed = models.PositiveIntegerField()
    input_tokens = models.PositiveBigIntegerField()
    output_tokens = models.PositiveBigIntegerField()
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["run", "turn"], name="one_step_per_turn"),)

    def __str__(self) -> str:
        return f"turn {self.turn}"


class Evaluation(models.Model):
    """A score, and the root of its record. A later score of the same name supersedes it, but both are kept."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="evaluations")
    turn = models.PositiveIntegerField(null=True, blank=True, help_text="Empty for a score of the whole run.")
    name = models.CharField(max_length=200)
    score = models.FloatField()
    evaluator = models.CharField(max_length=200)
    rationale = models.TextField(blank=True)
    is_latest = models.BooleanField(default=True, help_text="The newest of its name on its run or turn.")
    key = models.CharField(max_length=200, help_text="Identifies the request, so that a retry adds nothing.")
    record = RefField[StateRef]()
    holding = models.ForeignKey(Holding, models.PROTECT)
    created_at = models.DateTimeField()

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=["run", "key"], name="one_evaluation_per_key"),
            models.UniqueConstraint(
                fields=["run", "name"], condition=models.Q(is_latest=True, turn=None), name="one_latest_run_score"
            ),
        )
        indexes = (models.Index(fields=["project", "name", "run"], name="evaluations_by_name"),)

    def __str__(self) -> str:
        return f"{self.name} = {self.score}"
