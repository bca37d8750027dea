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
            name="Namespace",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("thread", models.TextField()),
                ("name", models.TextField()),
                ("thread_hash", models.CharField(max_length=64)),
                ("name_hash", models.CharField(max_length=64)),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("parent", models.CharField(blank=True, max_length=200)),
                ("invocation", models.TextField(blank=True)),
                ("record", cas.db.fields.RefField()),
                ("valued", models.TextField(help_text="The channels that have a value, as a JSON list.")),
                (
                    "replayed",
                    models.TextField(help_text="The channels that need the writes of ancestors, as a JSON list."),
                ),
                (
                    "is_deleted",
                    models.BooleanField(default=False, help_text="Kept only for a descendant that replays its writes."),
                ),
                (
                    "turns",
                    models.PositiveIntegerField(
                        default=0, help_text="How many turns of `run` lead up to this checkpoint."
                    ),
                ),
                (
                    "holding",
                    models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name="+", to="cas.holding"),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="cas.project"
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="versioning.run"
                    ),
                ),
                (
                    "namespace",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, to="checkpoints.namespace"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ThreadRun",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="versioning.run",
                    ),
                ),
                (
                    "namespace",
                    models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="checkpoints.namespace"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Writes",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("checkpoint", models.CharField(max_length=200)),
                ("record", cas.db.fields.RefField()),
                ("error", models.TextField(blank=True)),
                (
                    "holding",
                    models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name="+", to="cas.holding"),
                ),
                (
                    "namespace",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, to="checkpoints.namespace"
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="cas.project"),
                ),
            ],
        ),
        migrations.AddConstraint(
            model_name="namespace",
            constraint=models.UniqueConstraint(fields=("project", "thread_hash", "name_hash"), name="one_namespace"),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(fields=["project", "name"], name="checkpoints_by_age"),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(fields=["project", "invocation"], name="checkpoints_by_invocation"),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(fields=("namespace", "name"), name="one_checkpoint_per_id"),
        ),
        migrations.AddIndex(
            model_name="writes",
            index=models.Index(fields=["namespace", "checkpoint"], name="writes_by_checkpoint"),
        ),
    ]
