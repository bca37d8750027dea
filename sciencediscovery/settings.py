"""The server's settings. All that an operator may change comes from `SCIENCEDISCOVERY_*` variables."""

import secrets
from datetime import timedelta
from functools import cache
from urllib.parse import urlsplit

from django.utils.functional import lazy

from cas import limits
from sciencediscovery import __version__, config
from sciencediscovery.server import logs


@cache
def _stored_secret_key() -> str:
    from django.db import connection

    from cas.models import Installation

    if Installation._meta.db_table not in connection.introspection.table_names():
        raise Installation.DoesNotExist
    return Installation.objects.get().secret_key


def _secret_key() -> str:
    """The key is made with the store and kept in its database, so that all its servers share logins."""
    from cas.models import Installation

    try:
        return _stored_secret_key()
    except Installation.DoesNotExist:
        # `check --deploy` asks before there is a store. Nothing is signed with this: a server creates the store first.
        return secrets.token_urlsafe(64)


DATA_DIR = config.data_directory()
DATABASES = {"default": config.database_settings(DATA_DIR)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = lazy(_secret_key, str)()
DEBUG = False

_public = urlsplit(config.setting("PUBLIC_URL") or "")
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *(config.setting("ALLOWED_HOSTS") or "").replace(",", " ").split()]
if _public.hostname:
    ALLOWED_HOSTS.append(_public.hostname)
    CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"]
if _public.scheme == "https":
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_REDIRECT_EXEMPT = [r"^healthz$"]
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
SESSION_COOKIE_NAME = "sciencediscovery_session"
CSRF_COOKIE_NAME = "sciencediscovery_csrf"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 12}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

# Failed logins are counted in the database, so all workers and servers agree. Requests with a token skip this.
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
AXES_FAILURE_LIMIT = limits.FAILED_LOGINS
AXES_COOLOFF_TIME = timedelta(minutes=limits.LOCKOUT_MINUTES)
# A lockout is of one name at one address, so nobody can lock out a colleague elsewhere, or everyone behind a router.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_USERNAME_CALLABLE = "sciencediscovery.access.logins.account"
AXES_CLIENT_IP_CALLABLE = "sciencediscovery.access.logins.address"
AXES_LOCKOUT_CALLABLE = "sciencediscovery.access.logins.locked_out"
AXES_SENSITIVE_PARAMETERS = ["username", "csrfmiddlewaretoken", "next"]
AXES_RESET_ON_SUCCESS = AXES_DISABLE_ACCESS_LOG = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = AXES_ENABLE_ADMIN = AXES_VERBOSE = False

INSTALLED_APPS = [
    *config.STORE_APPS,
    "sciencediscovery.home",
    "sciencediscovery.server",  # Before staticfiles, two of whose commands it overrides.
    "sciencediscovery.web",
    "sciencediscovery.web.apps.AdminConfig",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "axes",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "sciencediscovery.server.metrics.count_requests",
    "sciencediscovery.server.requests.bound_memory",
    "sciencediscovery.server.health.AnyHostForHealthMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "sciencediscovery.server.forms.LoginBeforeLargeFormsMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "sciencediscovery.web.pages.routing.content_policy",
    "axes.middleware.AxesMiddleware",
    "sciencediscovery.server.health.DatabaseOutageMiddleware",
]
ROOT_URLCONF = "sciencediscovery.urls"
WSGI_APPLICATION = "sciencediscovery.wsgi.application"
TIME_ZONE = "UTC"
USE_I18N = False

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": ["sciencediscovery.web.templatetags.browser"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]
LOGIN_REDIRECT_URL = "admin:index"
STATIC_URL = "/static/"
STATIC_ROOT = config.setting("STATIC_ROOT")
WHITENOISE_USE_FINDERS = True  # Files are served from the apps' own folders, so `collectstatic` is optional.

REST_FRAMEWORK = {
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_AUTHENTICATION_CLASSES": [],
}
SPECTACULAR_SETTINGS = {
    "TITLE": "ScienceDiscovery",
    "DESCRIPTION": "Record, read and verify the turns of AI agents. Start with the **recording** routes.",
    "VERSION": __version__,
    "TAGS": [{"name": "recording"}, {"name": "runs"}, {"name": "objects"}, {"name": "artifacts"}],
    "OAS_VERSION": "3.1.0",
    "SERVE_INCLUDE_SCHEMA": False,
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
    "POSTPROCESSING_HOOKS": ["sciencediscovery.web.rest.schema.add_components"],
}

LOGGING = logs.LOGGING
