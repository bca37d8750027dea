from django.apps import AppConfig


class AccessConfig(AppConfig):
    name = "sciencediscovery.access"
    handlers = {"objects": "sciencediscovery.access.api"}
