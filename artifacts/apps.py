from django.apps import AppConfig


class ArtifactsConfig(AppConfig):
    name = "artifacts"
    handlers = {"artifacts": "artifacts.api.artifacts", "audit": "artifacts.api.audit"}
