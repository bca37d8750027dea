"""Versions and audit records are roots. Their rows index the immutable records that they keep alive."""

from functools import cached_property

import msgspec
from django.db import models

from cas.db.fields import RefField
from cas.models import Holding, Project
from cas.references import DataRef, StateRef
from versioning.models import Run
from versioning.records.descriptors import PATH_BYTES, ArtifactVersion


class Artifact(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    uid = models.CharField("id", max_length=64)
    name = models.CharField(max_length=PATH_BYTES)
    kind = models.CharField(max_length=20)
    origin = models.CharField(max_length=10)
    description = models.TextField(blank=True)
    session = models.CharField(max_length=200, blank=True, help_text="Where its first version was made.")
    current_version = models.PositiveIntegerField()
    created_at = models.DateTimeField()
    updated_at = models.DateTimeField()

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=["project", "uid"], name="one_artifact_per_id"),
            models.UniqueConstraint(fields=["project", "name"], name="one_artifact_per_name"),
        )
        indexes = (
            models.Index(fields=["project", "id"], name="artifacts_in_order"),
            models.Index(fields=["project", "kind", "id"], name="artifacts_by_kind"),
        )

    def __str__(self) -> str:
        return self.name


class Version(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    artifact = models.ForeignKey(Artifact, models.CASCADE, db_index=False, related_name="versions")
    uid = models.CharField("id", max_length=64)
    number = models.PositiveIntegerField()
    content = RefField[DataRef]()
    record = RefField[StateRef](help_text="Its `ArtifactVersion`, which depends on the content and on nothing else.")
    holding = models.ForeignKey(Holding, models.PROTECT, help_text="Of the record.")
    value = models.JSONField(help_text="A copy of the record's value.")
    session = models.CharField(max_length=200, blank=True)
    run = models.ForeignKey(
        Run, models.SET_NULL, null=True, blank=True, db_index=False, related_name="artifact_versions"
    )
    turn = models.PositiveIntegerField(null=True, blank=True)
    execution = models.CharField(max_length=64, blank=True, help_text="The id of the audit record that made it.")
    publication_id = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField()

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=["project", "uid"], name="one_version_per_id"),
            models.UniqueConstraint(fields=["artifact", "number"], name="one_version_per_number"),
        )
        indexes = (
            models.Index(fields=["project", "id"], name="versions_in_order"),
            models.Index(fields=["run", "turn"], name="versions_by_turn"),
            models.Index(fields=["project", "session", "id"], name="versions_by_session"),
            models.Index(fields=["project", "execution"], name="versions_by_execution"),
            models.Index(fields=["artifact", "publication_id"], name="versions_by_publication"),
        )

    def __str__(self) -> str:
        return f"{self.artifact.name}@{self.number}"

    @cached_property
    def entry(self) -> ArtifactVersion:
        return msgspec.convert(self.value, ArtifactVersion)


class AuditRecord(models.Model):
    """An execution, a prompt manifest, an MCP call, and so on: see `versioning.records.audits`."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    uid = models.CharField("id", max_length=64)
    kind = models.CharField(max_length=20)
    summary = models.CharField(max_length=200)
    status = models.CharField(max_length=9)
    record = RefField[StateRef]()
    holding = models.ForeignKey(Holding, models.PROTECT)
    session = models.CharField(max_length=200, blank=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, blank=True, db_index=False, related_name="audit_records")
    turn = models.PositiveIntegerField(null=True, blank=True)
    created_at = models.DateTimeField()

    class Meta:
        constraints = (models.UniqueConstraint(fields=["project", "uid"], name="one_audit_record_per_id"),)
        indexes = (
            models.Index(fields=["project", "id"], name="audit_in_order"),
            models.Index(fields=["project", "kind", "id"], name="audit_by_kind"),
            models.Index(fields=["project", "session", "id"], name="audit_by_session"),
            models.Index(fields=["run", "turn"], name="audit_by_turn"),
        )

    def __str__(self) -> str:
        return self.summary


class Use(models.Model):
    """An edge of the lineage, from an input to the version or execution that used it."""

    used = models.CharField(max_length=64, db_index=True, help_text="A version's id. It may be deleted or elsewhere.")
    version = models.ForeignKey(Version, models.CASCADE, null=True, related_name="uses")
    execution = models.ForeignKey(AuditRecord, models.CASCADE, null=True, related_name="uses")

    def __str__(self) -> str:
        return f"use of {self.used}"


class Derivation(models.Model):
    """Finds the execution that wrote a file, when that file is declared."""

    execution = models.ForeignKey(AuditRecord, models.CASCADE, related_name="derivations")
    key = models.CharField(max_length=64, db_index=True, help_text="The hash of workspace, path and content digest.")

    def __str__(self) -> str:
        return self.key


class Materialization(models.Model):
    """The version that was last copied to a path of a workspace."""

    version = models.ForeignKey(Version, models.CASCADE, related_name="materializations")
    workspace = models.CharField(max_length=200, db_index=True)
    path = models.TextField()

    def __str__(self) -> str:
        return self.path
