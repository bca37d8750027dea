from django.apps import AppConfig


class SearchConfig(AppConfig):
    name = "sciencediscovery.search"
    handlers = {"inspection": "sciencediscovery.search.api"}
