from django.apps import AppConfig, apps


class AccessConfig(AppConfig):
    name = "sciencediscovery.access"
    handlers = {"objects": "sciencediscovery.access.api"}

    def ready(self) -> None:
        # Only the server's settings have commands that change users. Without them, a short command skips the import.
        if apps.is_installed("django.contrib.sessions"):
            from sciencediscovery.access import signals  # noqa: F401
