"""Home: recent runs and the store's health, or how to record a first run."""

from django.db.models import Count
from django.http import HttpRequest, HttpResponse

from cas.errors import Forbidden
from sciencediscovery.access import rights
from sciencediscovery.maintenance import scope, usage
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
    runs = Run.objects.filter(project__in=rights.visible_projects(user_of(request)))
    by_status = dict(runs.values_list("status").annotate(Count("id")).order_by())
    recent = run_rows(list(runs.order_by("-id").values_list("id", flat=True)[:12]))
    return show(
        request,
        caller,
        "home/home.html",
        "Home",
        rows=recent,
        total=sum(by_status.values()),
        by_status=by_status,
        with_project=len({row.run.project_id for row in recent}) > 1,
        health=_health(caller),
        first_run=FIRST_RUN.format(url=request.build_absolute_uri("/").rstrip("/")),
    )


def _health(caller: Caller) -> usage.Health | None:
    """Only operators and maintainers see it."""
    try:
        return usage.health(scope.of(caller))
    except Forbidden:
        return None
