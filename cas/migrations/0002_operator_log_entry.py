from django.db import migrations


class Migration(migrations.Migration):
    """Renames a model. Its table and rows stay as they are."""

    dependencies = [("cas", "0001_initial")]

    operations = [
        migrations.AlterModelTable(name="auditentry", table="cas_auditentry"),
        migrations.RenameModel(old_name="AuditEntry", new_name="OperatorLogEntry"),
        migrations.AlterModelOptions(name="operatorlogentry", options={"verbose_name_plural": "operator log entries"}),
    ]
