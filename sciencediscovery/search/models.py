"""The search index.

The first migration puts triggers on `Words` and `Occurrence`. SQLite drops a table's triggers when a migration rebuilds
the table, so such a migration must create them again.
"""

from django.db import models

from cas.models import Project
from versioning.models import Turn


class Text(models.Model):
    """One distinct message, tool call, result or list of files. A trigger deletes it with its last occurrence."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    key = models.CharField(max_length=32, help_text="A hash of the kind, label and body.")
    kind = models.CharField(max_length=7)
    label = models.CharField(max_length=200, help_text="A message's role, or a tool's name.")
    body = models.BinaryField(help_text="Compressed UTF-8, in which NUL and lone surrogates are kept.")

    class Meta:
        constraints = (models.UniqueConstraint(fields=["project", "key"], name="one_text_per_key"),)

    def __str__(self) -> str:
        return f"{self.kind} {self.key}"


class Words(models.Model):
    """The distinct words of a text, which is what the full-text index holds. A very long text has several rows."""

    id = models.BigIntegerField(primary_key=True, help_text="See `fulltext.row_id`.")
    text = models.ForeignKey(Text, models.CASCADE)
    words = models.TextField()

    def __str__(self) -> str:
        return f"words of text {self.text_id}"


class Occurrence(models.Model):
    """A turn that brought a text into its run."""

    text = models.ForeignKey(Text, models.CASCADE, db_index=False)
    turn = models.ForeignKey(Turn, models.CASCADE, related_name="+")

    class Meta:
        constraints = (models.UniqueConstraint(fields=["text", "turn"], name="occurs_once"),)

    def __str__(self) -> str:
        return f"occurrence of text {self.text_id}"


class IndexPosition(models.Model):
    """The last of a project's turns that has been indexed.

    Turns are added under the project's lock, so their ids rise in the order of their commits, and none is skipped.
    """

    project = models.OneToOneField(Project, models.CASCADE, primary_key=True, related_name="+")
    last_turn_id = models.BigIntegerField()
    claimed_at = models.DateTimeField(null=True, help_text="When an indexer began the next turns. See `progress`.")
    one_by_one_until = models.BigIntegerField(default=0, help_text="The last turn of a batch that failed.")

    class Meta:
        db_table = "search_progress"

    def __str__(self) -> str:
        return f"indexed up to row {self.last_turn_id}"


class Unread(models.Model):
    """A turn that the index has passed over. It is tried again later."""

    class Reason(models.TextChoices):
        DAMAGED = "damaged"
        TOO_LARGE = "too-large"
        FAILED = "failed"

    turn = models.OneToOneField(Turn, models.CASCADE, primary_key=True, related_name="+")
    reason = models.CharField(max_length=9, choices=Reason, default=Reason.DAMAGED)
    tried_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"unread row {self.pk}"


class Fingerprint(models.Model):
    """See `versioning.diffs.turn_content.TurnContent.fingerprint`."""

    turn = models.OneToOneField(Turn, models.CASCADE, primary_key=True, related_name="fingerprint")
    value = models.CharField(max_length=32)

    def __str__(self) -> str:
        return self.value
