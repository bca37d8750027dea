from django.db import migrations


class Migration(migrations.Migration):
    """Renames a model. Its table and rows stay as they are."""

    dependencies = [("search", "0001_initial")]

    operations = [
        migrations.AlterModelTable(name="progress", table="search_progress"),
        migrations.RenameModel(old_name="Progress", new_name="IndexPosition"),
    ]
