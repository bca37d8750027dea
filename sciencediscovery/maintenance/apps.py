from django.apps import AppConfig


class MaintenanceConfig(AppConfig):
    name = "sciencediscovery.maintenance"
    handlers = {"maintenance": "sciencediscovery.maintenance.api"}
