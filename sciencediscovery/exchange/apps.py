from django.apps import AppConfig


class ExchangeConfig(AppConfig):
    name = "sciencediscovery.exchange"
    handlers = {
        "artifacts": "sciencediscovery.exchange.api.bundles",
        "exchange": "sciencediscovery.exchange.api.oci",
        "transcripts": "sciencediscovery.exchange.api.transcripts",
    }
