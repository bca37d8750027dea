"""The WSGI application, for `sciencediscovery serve`, `manage.py runserver` and any other WSGI server.

Loading it creates or migrates the store. It runs no jobs: those need `sciencediscovery worker`.
"""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connections

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "sciencediscovery.settings")
application = get_wsgi_application()

from sciencediscovery.store import setup  # noqa: E402 - it imports models, so Django must be set up first

setup.prepare(settings.DATA_DIR)
connections.close_all()  # A server may fork its workers next, and they must not share a connection.
