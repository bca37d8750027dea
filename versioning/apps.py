from django.apps import AppConfig


class VersioningConfig(AppConfig):
    name = "versioning"
    handlers = {
        "evaluations": "versioning.api.evaluations",
        "objects": "versioning.api.objects",
        "runs": "versioning.api.runs",
    }
