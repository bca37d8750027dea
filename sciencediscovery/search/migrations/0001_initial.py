import django.db.models.deletion
from django.db import migrations, models

from sciencediscovery.search import fulltext


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("cas", "0001_initial"),
        ("versioning", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Fingerprint",
            fields=[
                (
                    "turn",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="fingerprint",
                        serialize=False,
                        to="versioning.turn",
                    ),
                ),
                ("value", models.CharField(max_length=32)),
            ],
        ),
        migrations.CreateModel(
            name="Progress",
            fields=[
                (
                    "project",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="cas.project",
                    ),
                ),
                ("last_turn_id", models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Unread",
            fields=[
                (
                    "turn",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="versioning.turn",
                    ),
                ),
                ("tried_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Text",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(help_text="A hash of the kind, label and body.", max_length=32)),
                ("kind", models.CharField(max_length=7)),
                ("label", models.CharField(help_text="A message's role, or a tool's name.", max_length=200)),
                ("body", models.BinaryField(help_text="Compressed UTF-8, in which NUL and lone surrogates are kept.")),
                (
                    "project",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="cas.project"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Occurrence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "turn",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="versioning.turn"
                    ),
                ),
                (
                    "text",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="search.text"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Words",
            fields=[
                ("id", models.BigIntegerField(help_text="See `fulltext.row_id`.", primary_key=True, serialize=False)),
                ("words", models.TextField()),
                ("text", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="search.text")),
            ],
        ),
        migrations.AddConstraint(
            model_name="text",
            constraint=models.UniqueConstraint(fields=("project", "key"), name="one_text_per_key"),
        ),
        migrations.AddConstraint(
            model_name="occurrence",
            constraint=models.UniqueConstraint(fields=("text", "turn"), name="occurs_once"),
        ),
        migrations.RunPython(fulltext.create),
    ]
