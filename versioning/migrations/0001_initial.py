import django.db.models.deletion
from django.db import migrations, models

import cas.db.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("cas", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200, verbose_name="id")),
                ("agent", models.CharField(max_length=200)),
                ("model", models.CharField(blank=True, max_length=200)),
                ("session", models.CharField(blank=True, max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[("running", "Running"), ("completed", "Completed"), ("failed", "Failed")],
                        default="running",
                        max_length=9,
                    ),
                ),
                ("error", models.TextField(blank=True)),
                (
                    "epoch",
                    models.PositiveIntegerField(
                        default=0, help_text="Raised by each resume, which shuts out earlier runners."
                    ),
                ),
                ("start", cas.db.fields.RefField()),
                (
                    "head",
                    cas.db.fields.RefField(
                        help_text="The next step's parent. At first a fork's is the step it left.", null=True
                    ),
                ),
                ("turns", models.PositiveIntegerField(default=0, help_text="With those that a fork inherits.")),
                (
                    "first_turn",
                    models.PositiveIntegerField(
                        default=0, help_text="Turns before this one are rows of `forked_from`."
                    ),
                ),
                ("input_tokens", models.PositiveBigIntegerField(default=0)),
                ("output_tokens", models.PositiveBigIntegerField(default=0)),
                ("started_at", models.DateTimeField()),
                ("updated_at", models.DateTimeField()),
                (
                    "forked_from",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="forks",
                        to="versioning.run",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="subagents",
                        to="versioning.run",
                    ),
                ),
                ("project", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="cas.project")),
            ],
        ),
        migrations.CreateModel(
            name="Evaluation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "turn",
                    models.PositiveIntegerField(blank=True, help_text="Empty for a score of the whole run.", null=True),
                ),
                ("name", models.CharField(max_length=200)),
                ("score", models.FloatField()),
                ("evaluator", models.CharField(max_length=200)),
                ("rationale", models.TextField(blank=True)),
                (
                    "is_latest",
                    models.BooleanField(default=True, help_text="The newest of its name on its run or turn."),
                ),
                (
                    "key",
                    models.CharField(help_text="Identifies the request, so that a retry adds nothing.", max_length=200),
                ),
                ("record", cas.db.fields.RefField()),
                ("created_at", models.DateTimeField()),
                ("holding", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="cas.holding")),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="evaluations",
                        to="versioning.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Turn",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("turn", models.PositiveIntegerField()),
                ("step", cas.db.fields.RefField()),
                ("workspace", cas.db.fields.RefField(help_text="The tree that the turn left.")),
                ("said", models.TextField(help_text="The beginning of the model's reply.")),
                ("tools", models.TextField(help_text="The name of each tool that returned a result, one a line.")),
                ("tool_errors", models.PositiveIntegerField()),
                ("attempts", models.PositiveIntegerField()),
                (
                    "messages_dropped",
                    models.PositiveIntegerField(
                        help_text="How many that the model saw last turn are gone: compaction."
                    ),
                ),
                ("subagents", models.PositiveIntegerField()),
                ("files_added", models.PositiveIntegerField()),
                ("files_changed", models.PositiveIntegerField()),
                ("files_removed", models.PositiveIntegerField()),
                ("input_tokens", models.PositiveBigIntegerField()),
                ("output_tokens", models.PositiveBigIntegerField()),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="own_turns",
                        to="versioning.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="LiveRef",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=2048)),
                ("target", cas.db.fields.RefField()),
                ("holding", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="cas.holding")),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
            ],
            options={
                "verbose_name": "ref",
                "constraints": [models.UniqueConstraint(fields=("project", "name"), name="one_ref_per_name")],
            },
        ),
        migrations.CreateModel(
            name="RefEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=2048)),
                ("target", cas.db.fields.RefField()),
                ("created_at", models.DateTimeField()),
                ("holding", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="cas.holding")),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["project", "name", "id"], name="ref_history")],
            },
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["project", "agent"], name="runs_by_agent"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["project", "session"], name="runs_by_session"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["project", "model"], name="runs_by_model"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["project", "status"], name="runs_by_status"),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.UniqueConstraint(fields=("project", "name"), name="one_run_per_id"),
        ),
        migrations.AddIndex(
            model_name="evaluation",
            index=models.Index(fields=["project", "name", "run"], name="evaluations_by_name"),
        ),
        migrations.AddConstraint(
            model_name="evaluation",
            constraint=models.UniqueConstraint(fields=("run", "key"), name="one_evaluation_per_key"),
        ),
        migrations.AddConstraint(
            model_name="evaluation",
            constraint=models.UniqueConstraint(
                condition=models.Q(("is_latest", True), ("turn", None)),
                fields=("run", "name"),
                name="one_latest_run_score",
            ),
        ),
        migrations.AddConstraint(
            model_name="turn",
            constraint=models.UniqueConstraint(fields=("run", "turn"), name="one_step_per_turn"),
        ),
    ]
