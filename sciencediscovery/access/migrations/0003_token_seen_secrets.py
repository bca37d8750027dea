from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("access", "0002_token_maker"),
    ]

    operations = [
        migrations.AddField(
            model_name="token",
            name="seen_secrets",
            field=models.JSONField(default=list, editable=False, help_text="Fingerprints: see `seen_secrets.py`."),
        ),
    ]
