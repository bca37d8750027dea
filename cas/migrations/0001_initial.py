import django.core.validators
import django.db.models.deletion
import django.db.models.functions.datetime
from django.db import migrations, models

import cas.db.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="OperatorLogEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "key",
                    models.CharField(
                        blank=True, db_index=True, help_text="Lets a repeated request be known.", max_length=300
                    ),
                ),
                ("action", models.CharField(max_length=30)),
                ("actor", models.CharField(max_length=200)),
                ("project_name", models.CharField(blank=True, max_length=100)),
                ("subject", models.CharField(max_length=2048)),
                ("details", models.JSONField(default=dict)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "db_table": "cas_auditentry",
                "verbose_name": "audit log entry",
                "verbose_name_plural": "audit log entries",
            },
        ),
        migrations.CreateModel(
            name="Holding",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("is_record", models.BooleanField()),
                (
                    "leased_until",
                    models.BigIntegerField(
                        help_text="Unix time. Until then, collection spares it even without a root."
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Project",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "name",
                    models.CharField(
                        max_length=100,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "^[a-zA-Z0-9][a-zA-Z0-9_.-]{0,99}\\Z", "Use letters, digits, '_', '.' and '-'."
                            )
                        ],
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Upload",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "batch",
                    models.CharField(
                        blank=True, db_index=True, help_text="Empty once no writer wants it.", max_length=32
                    ),
                ),
                ("key", models.CharField(db_index=True, max_length=255)),
                ("digest", models.CharField(max_length=71)),
                ("size", models.PositiveBigIntegerField()),
                ("created_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
            ],
        ),
        migrations.CreateModel(
            name="CorruptionReport",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("pool", models.CharField(max_length=11)),
                ("digest", models.CharField(db_index=True, max_length=71)),
                ("size", models.PositiveBigIntegerField()),
                ("fault", models.CharField(max_length=20)),
                ("detail", models.TextField()),
                (
                    "status",
                    models.CharField(
                        choices=[("open", "Open"), ("quarantined", "Quarantined"), ("closed", "Closed")],
                        default="open",
                        max_length=11,
                    ),
                ),
                ("found_by", models.CharField(max_length=200)),
                ("found_at", models.DateTimeField(auto_now_add=True)),
                ("closed_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("status", "closed"), _negated=True),
                        fields=("digest", "pool"),
                        name="one_open_report_per_address",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Pin",
            fields=[
                (
                    "holding",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT, primary_key=True, serialize=False, to="cas.holding"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Installation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("store_id", models.CharField(max_length=32)),
                ("secret_key", models.CharField(max_length=100)),
            ],
            options={
                "constraints": [models.CheckConstraint(condition=models.Q(("id", 1)), name="one_installation")],
            },
        ),
        migrations.CreateModel(
            name="Object",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("pool", models.CharField(max_length=11)),
                ("digest", models.CharField(max_length=71)),
                ("size", models.PositiveBigIntegerField()),
                (
                    "state",
                    models.CharField(
                        choices=[("stored", "Stored"), ("quarantined", "Quarantined")], default="stored", max_length=11
                    ),
                ),
                (
                    "key",
                    models.CharField(
                        blank=True,
                        db_default="",
                        help_text="Where the bytes are, if the address does not say.",
                        max_length=255,
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(condition=models.Q(("state", "quarantined")), fields=["state"], name="lost_objects")
                ],
                "constraints": [models.UniqueConstraint(fields=("digest", "pool"), name="one_object_per_address")],
            },
        ),
        migrations.AddField(
            model_name="holding",
            name="object",
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, to="cas.object"),
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "key",
                    models.CharField(
                        help_text="Makes a repeated request find the same job.", max_length=300, unique=True
                    ),
                ),
                ("kind", models.CharField(choices=[("verify", "Verify"), ("gc", "Collection")], max_length=6)),
                ("options", models.JSONField(default=dict)),
                ("requested_by", models.CharField(max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=9,
                    ),
                ),
                (
                    "attempts",
                    models.PositiveIntegerField(
                        default=0, help_text="Raised by each claim, which shuts out earlier ones."
                    ),
                ),
                ("cursor", models.BigIntegerField(default=0, help_text="Where the next attempt goes on.")),
                ("done", models.PositiveBigIntegerField(default=0)),
                ("total", models.PositiveBigIntegerField(default=0, help_text="0 while it is not known.")),
                ("result", cas.db.fields.QueriedJSONField(blank=True, null=True)),
                ("error_code", models.CharField(blank=True, max_length=50)),
                ("error", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("started_at", models.DateTimeField(blank=True, null=True)),
                ("heartbeat_at", models.DateTimeField(blank=True, null=True)),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
                (
                    "project",
                    models.ForeignKey(
                        blank=True,
                        help_text="None for the whole store.",
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="cas.project",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="holding",
            name="project",
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, to="cas.project"),
        ),
        migrations.AddIndex(
            model_name="holding",
            index=models.Index(fields=["project", "id"], name="holdings_in_order"),
        ),
        migrations.AddConstraint(
            model_name="holding",
            constraint=models.UniqueConstraint(fields=("object", "project", "is_record"), name="held_once"),
        ),
    ]
