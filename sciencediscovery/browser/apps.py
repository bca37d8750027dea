from django.contrib.admin import apps


class AdminConfig(apps.SimpleAdminConfig):
    default = False  # It stands for `django.contrib.admin`, not for this package.
    default_site = "sciencediscovery.browser.site.BrowserSite"
