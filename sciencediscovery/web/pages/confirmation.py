"""The pages before and after an action: asking whether to go ahead, and showing a new secret."""

import secrets
from collections.abc import Mapping
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare, salted_hmac

from cas.references import sha256
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import caller_of, show


def new_form_id() -> str:
    return _signed(secrets.token_hex(32))


def is_our_form_id(form_id: str) -> bool:
    """Whether it came from `new_form_id`, and so holds 256 random bits. A script can send any id that it likes."""
    return constant_time_compare(form_id, _signed(form_id[:64]))


def _signed(random_hex: str) -> str:
    return random_hex + salted_hmac("form id", random_hex, algorithm="sha256").hexdigest()


class OnceForm(forms.Form):
    """A form whose operation is performed once, however often the browser sends it."""

    form_id = forms.CharField(widget=forms.HiddenInput, required=False, initial=new_form_id)

    def operation_key(self) -> str | None:
        """For the operation's `key`."""
        values = sent_values(self.data)
        return sha256(values) if values else None


def sent_values(data: Mapping[str, Any]) -> str | None:
    """Text that is equal for each sending of one `OnceForm`. Going back and changing a value makes a new request."""
    if not data.get("form_id"):
        return None
    return repr(sorted((name, data[name]) for name in data if name != "csrfmiddlewaretoken"))


def submitted(request: HttpRequest) -> Any:
    """The data to bind a form to. Unlike `request.POST or None`, it binds a POST that has no fields."""
    return request.POST if request.method == "POST" else None


def confirm(
    request: HttpRequest,
    title: str,
    *,
    subject: str,
    consequence: str,
    button: str,
    back: str,
    warning: str = "",
    form: forms.Form | None = None,
    caller: Caller | None = None,
    template: str = "admin/confirmation.html",
    **more: Any,
) -> HttpResponse:
    """A page that names `subject` and posts to its own URL. `back` is where to go instead.

    A `template` that extends the usual one can fill its block `details` from `more`.
    """
    context = {"subject": subject, "consequence": consequence, "warning": warning, "button": button, "back": back}
    response = show(request, caller or caller_of(request), template, title, form=form, **context, **more)
    if form and form.errors:
        response.status_code = 400
    return response


def show_secret(request: HttpRequest, title: str, secret: str, *, back: str) -> HttpResponse:
    """The answer to the POST that made `secret`. A redirect would have to keep it in the session or a cookie."""
    return show(request, caller_of(request), "admin/secret.html", title, secret=secret, back=back)
