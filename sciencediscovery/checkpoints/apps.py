from django.apps import AppConfig


class CheckpointsConfig(AppConfig):
    name = "sciencediscovery.checkpoints"
    handlers = {"checkpoints": "sciencediscovery.checkpoints.api"}
