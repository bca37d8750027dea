import django.core.validators
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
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
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("digest", "pool"), name="one_object_per_address")],
            },
        ),
        migrations.AddField(
            model_name="holding",
            name="object",
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, to="cas.object"),
        ),
        migrations.AddField(
            model_name="holding",
            name="project",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="cas.project"),
        ),
        migrations.AddConstraint(
            model_name="holding",
            constraint=models.UniqueConstraint(fields=("object", "project", "is_record"), name="held_once"),
        ),
    ]
