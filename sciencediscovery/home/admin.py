"""Home: recent runs and the store's health, or how to record a first run."""

from django.db.models import Count
from django.http import HttpRequest, HttpResponse

from sciencediscovery.access import rights
from sciencediscovery.maintenance import usage
from sciencediscovery.protocol import Role
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import page, show, user_of
from versioning.admin.runs import run_rows
from versioning.models import Run

FIRST_RUN = """\
import sciencediscovery as sd

project = sd.connect({url!r}, token=TOKEN)
with project.start_run(agent="analyst") as run:
    with run.turn({{"model": "m", "messages": [{{"role": "user", "content": "Hello"}}]}}) as turn:
        turn.model_result({{"role": "assistant", "content": "Hello to you"}})"""


@page("/", "index")
def home(request: HttpRequest, caller: Caller) -> HttpResponse:
    user = user_of(request)
    projects = rights.visible_projects(user)
    runs = Run.objects.filter(project__in=projects)
    by_status = dict(runs.values_list("status").annotate(Count("id")).order_by())
    recent = run_rows(list(runs.order_by("-id").values_list("id", flat=True)[:12]))
    maintained = rights.visible_projects(user, Role.MAINTAINER)
    return show(
        request,
        caller,
        "home/home.html",
        "Home",
        rows=recent,
        total=sum(by_status.values()),
        by_status=by_status,
        with_project=len({row.run.project_id for row in recent}) > 1,
        health=(caller.is_operator or maintained.exists()) and usage.health(None if caller.is_operator else maintained),
        first_run=FIRST_RUN.format(url=request.build_absolute_uri("/").rstrip("/")),
    )
