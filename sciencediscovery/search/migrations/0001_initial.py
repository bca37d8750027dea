import django.db.models.deletion
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

# The full-text index of `search_words`, and the trigger that deletes a text along with its last occurrence.
# The databases keep this text as it is written, so its spacing is part of the schema.
FULL_TEXT_SCHEMA = {
    "sqlite": [
        (
            "CREATE VIRTUAL TABLE search_index USING fts5(\n"
            "            words, content=search_words, content_rowid=id, tokenize=ascii, detail=none, columnsize=0)"
        ),
        (
            "CREATE TRIGGER search_index_add AFTER INSERT ON search_words BEGIN\n"
            "            INSERT INTO search_index (rowid, words) VALUES (new.id, new.words); END"
        ),
        (
            "CREATE TRIGGER search_index_drop AFTER DELETE ON search_words BEGIN\n"
            "            INSERT INTO search_index (search_index, rowid, words) VALUES ('delete', old.id, old.words); END"
        ),
        (
            "CREATE TRIGGER search_forget AFTER DELETE ON search_occurrence WHEN NOT EXISTS (SELECT 1 FROM search_occurrence WHERE text_id = old.text_id) BEGIN \n"
            "DELETE FROM search_words WHERE text_id = old.text_id; DELETE FROM search_text WHERE id = old.text_id;\n"
            " END"
        ),
    ],
    "postgresql": [
        "CREATE INDEX search_index ON search_words USING gin (array_to_tsvector(string_to_array(words, ' ')))",
        (
            "CREATE FUNCTION search_forget() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN\n"
            "            IF NOT EXISTS (SELECT 1 FROM search_occurrence WHERE text_id = old.text_id) THEN \n"
            "DELETE FROM search_words WHERE text_id = old.text_id; DELETE FROM search_text WHERE id = old.text_id;\n"
            " END IF; RETURN NULL; END $$"
        ),
        (
            "CREATE TRIGGER search_forget AFTER DELETE ON search_occurrence\n"
            "            FOR EACH ROW EXECUTE FUNCTION search_forget()"
        ),
    ],
}


def create_full_text_index(_apps: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    for statement in FULL_TEXT_SCHEMA[editor.connection.vendor]:
        editor.execute(statement, None)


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
            name="IndexPosition",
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
            options={"db_table": "search_progress"},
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
        migrations.RunPython(create_full_text_index),
    ]
