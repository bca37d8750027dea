#!/usr/bin/env python
"""Django's own commands, such as `check --deploy` and `makemigrations`, on the store that the environment names."""

import sys

from django.core.management import execute_from_command_line

from sciencediscovery import config
from sciencediscovery.server.serve import set_up_server

if __name__ == "__main__":
    set_up_server(config.data_directory())
    execute_from_command_line(sys.argv)
