import django.db.models.deletion
from django.db import migrations, models

import cas.db.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("cas", "0001_initial"),
        ("versioning", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Artifact",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.CharField(max_length=64, verbose_name="id")),
                ("name", models.CharField(max_length=2000)),
                ("kind", models.CharField(max_length=20)),
                ("origin", models.CharField(max_length=10)),
                ("description", models.TextField(blank=True)),
                (
                    "session",
                    models.CharField(blank=True, help_text="Where its first version was made.", max_length=200),
                ),
                ("current_version", models.PositiveIntegerField()),
                ("created_at", models.DateTimeField()),
                ("updated_at", models.DateTimeField()),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="AuditRecord",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.CharField(max_length=64, verbose_name="id")),
                ("kind", models.CharField(max_length=20)),
                ("summary", models.CharField(max_length=200)),
                ("status", models.CharField(max_length=9)),
                ("record", cas.db.fields.RefField()),
                ("session", models.CharField(blank=True, max_length=200)),
                ("turn", models.PositiveIntegerField(blank=True, null=True)),
                ("created_at", models.DateTimeField()),
                ("holding", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="cas.holding")),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
                (
                    "run",
                    models.ForeignKey(
                        blank=True,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="audit_records",
                        to="versioning.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Derivation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "key",
                    models.CharField(
                        db_index=True, help_text="The hash of workspace, path and content digest.", max_length=64
                    ),
                ),
                (
                    "execution",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="derivations",
                        to="artifacts.auditrecord",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Version",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.CharField(max_length=64, verbose_name="id")),
                ("number", models.PositiveIntegerField()),
                ("content", cas.db.fields.RefField()),
                (
                    "record",
                    cas.db.fields.RefField(
                        help_text="Its `ArtifactVersion`, which depends on the content and on nothing else."
                    ),
                ),
                ("value", models.JSONField(help_text="A copy of the record's value.")),
                ("session", models.CharField(blank=True, max_length=200)),
                ("turn", models.PositiveIntegerField(blank=True, null=True)),
                (
                    "execution",
                    models.CharField(blank=True, help_text="The id of the audit record that made it.", max_length=64),
                ),
                ("publication_id", models.CharField(blank=True, max_length=200)),
                ("created_at", models.DateTimeField()),
                (
                    "artifact",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="versions",
                        to="artifacts.artifact",
                    ),
                ),
                (
                    "holding",
                    models.ForeignKey(
                        help_text="Of the record.", on_delete=django.db.models.deletion.PROTECT, to="cas.holding"
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
                (
                    "run",
                    models.ForeignKey(
                        blank=True,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="artifact_versions",
                        to="versioning.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Use",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "used",
                    models.CharField(
                        db_index=True, help_text="A version's id. It may be deleted or elsewhere.", max_length=64
                    ),
                ),
                (
                    "execution",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="uses",
                        to="artifacts.auditrecord",
                    ),
                ),
                (
                    "version",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="uses",
                        to="artifacts.version",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Materialization",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("workspace", models.CharField(db_index=True, max_length=200)),
                ("path", models.TextField()),
                (
                    "version",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="materializations",
                        to="artifacts.version",
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="artifact",
            index=models.Index(fields=["project", "id"], name="artifacts_in_order"),
        ),
        migrations.AddIndex(
            model_name="artifact",
            index=models.Index(fields=["project", "kind", "id"], name="artifacts_by_kind"),
        ),
        migrations.AddConstraint(
            model_name="artifact",
            constraint=models.UniqueConstraint(fields=("project", "uid"), name="one_artifact_per_id"),
        ),
        migrations.AddConstraint(
            model_name="artifact",
            constraint=models.UniqueConstraint(fields=("project", "name"), name="one_artifact_per_name"),
        ),
        migrations.AddIndex(
            model_name="auditrecord",
            index=models.Index(fields=["project", "id"], name="audit_in_order"),
        ),
        migrations.AddIndex(
            model_name="auditrecord",
            index=models.Index(fields=["project", "kind", "id"], name="audit_by_kind"),
        ),
        migrations.AddIndex(
            model_name="auditrecord",
            index=models.Index(fields=["project", "session", "id"], name="audit_by_session"),
        ),
        migrations.AddIndex(
            model_name="auditrecord",
            index=models.Index(fields=["run", "turn"], name="audit_by_turn"),
        ),
        migrations.AddConstraint(
            model_name="auditrecord",
            constraint=models.UniqueConstraint(fields=("project", "uid"), name="one_audit_record_per_id"),
        ),
        migrations.AddIndex(
            model_name="version",
            index=models.Index(fields=["project", "id"], name="versions_in_order"),
        ),
        migrations.AddIndex(
            model_name="version",
            index=models.Index(fields=["run", "turn"], name="versions_by_turn"),
        ),
        migrations.AddIndex(
            model_name="version",
            index=models.Index(fields=["project", "session", "id"], name="versions_by_session"),
        ),
        migrations.AddIndex(
            model_name="version",
            index=models.Index(fields=["project", "execution"], name="versions_by_execution"),
        ),
        migrations.AddIndex(
            model_name="version",
            index=models.Index(fields=["artifact", "publication_id"], name="versions_by_publication"),
        ),
        migrations.AddConstraint(
            model_name="version",
            constraint=models.UniqueConstraint(fields=("project", "uid"), name="one_version_per_id"),
        ),
        migrations.AddConstraint(
            model_name="version",
            constraint=models.UniqueConstraint(fields=("artifact", "number"), name="one_version_per_number"),
        ),
    ]
