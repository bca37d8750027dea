from django.apps import AppConfig
from django.contrib.admin import apps as admin_apps


class WebConfig(AppConfig):
    name = "sciencediscovery.web"
    label = "browser"


class AdminConfig(admin_apps.AdminConfig):
    """Installed in place of `django.contrib.admin`, to make ours the default site."""

    default = False
    default_site = "sciencediscovery.web.pages.site.BrowserSite"
