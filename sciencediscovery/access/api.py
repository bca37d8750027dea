"""Telling callers who they are."""

from cas.models import Installation
from sciencediscovery.protocol import objects as ops
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def who_am_i(op: ops.WhoAmI, caller: Caller) -> ops.Identity:
    project = caller.own_project.name if caller.own_project else None
    return ops.Identity(caller.name, project, caller.role, Installation.objects.get().store_id)
