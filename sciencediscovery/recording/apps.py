from django.apps import AppConfig


class RecordingConfig(AppConfig):
    name = "sciencediscovery.recording"
    handlers = {"recording": "sciencediscovery.recording.api"}
