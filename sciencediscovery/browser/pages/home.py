"""Home."""

from django.http import HttpRequest, HttpResponse

from sciencediscovery.browser.routing import page, show
from sciencediscovery.handlers import Caller


@page("/", "index")
def home(request: HttpRequest, caller: Caller) -> HttpResponse:
    return show(request, caller, "admin/page.html", "Home")
