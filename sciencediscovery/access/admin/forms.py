"""What the forms of access share: each takes effect once, and changes only what the person changed."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils import timezone
from django.utils.crypto import salted_hmac

from cas.errors import Error
from cas.models import OperatorLogEntry
from cas.references import sha256
from sciencediscovery.access.changes import Actor
from sciencediscovery.access.models import Token
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import OnceForm, is_our_form_id, sent_values, show_secret
from sciencediscovery.web.pages.model_admin import BrowserAdmin, BrowserForm, Row
from sciencediscovery.web.pages.routing import user_of

# For this long, sending a form again shows its secret again. A browser drops the first answer to a double click.
SECRET_REPEATED_FOR = timedelta(minutes=2)


def actor_of(request: HttpRequest) -> Actor:
    """The seed needs the store's key, the session and the form's random id, which only the browser has.

    An id that the sender chose could be guessed by whoever has a backup, so it gives no seed.
    """
    user = user_of(request)
    if not (values := sent_values(request.POST)):
        return Actor(user)
    sent = f"{user.pk} {request.path} {values}"
    if not is_our_form_id(request.POST["form_id"]):
        return Actor(user, key=sha256(sent))
    seed = salted_hmac("access form", f"{request.session.session_key} {sent}", algorithm="sha512").digest()
    return Actor(user, key=sha256(sent), seed=seed)


class AccessForm(OnceForm, BrowserForm):
    pass


class EditForm(AccessForm):
    """It sends back the values that it showed, so that a page left open cannot undo what others have done since."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for field in self.visible_fields():
            field.field.show_hidden_initial = True
            # After the back button, a browser would put an old edit into the fresh page, where it counts as new.
            field.field.widget.attrs["autocomplete"] = "off"

    def shown(self, name: str) -> Any:
        return self.fields[name].to_python(self.data.get(self.add_initial_prefix(name), self.initial[name]))

    def edited(self, name: str) -> Any:
        """The field's new value, or None if the person left it alone."""
        value = self.cleaned_data[name]
        return None if value == self.shown(name) else value


class OnceAdmin(BrowserAdmin[Row]):
    """An admin whose forms have a `form_id`, and whose views pass `actor_of(request)` to their service."""

    def url(self, route: str, view: Callable[..., HttpResponse], *args: Any, **kwargs: Any) -> URLPattern:
        def once(request: HttpRequest, **values: str) -> HttpResponse:
            actor = actor_of(request)
            if entry := actor.earlier_entry():
                return self._repeated(request, actor, entry)
            # The two requests of a double click run side by side. The slower is refused, by its form or its service.
            try:
                response = view(request, **values)
            except Error:
                if entry := actor.earlier_entry():
                    return self._repeated(request, actor, entry)
                raise
            if response.status_code >= 400 and (entry := actor.earlier_entry()):
                return self._repeated(request, actor, entry)
            return response

        return super().url(route, once, *args, **kwargs)

    def secret_of(self, actor: Actor, entry: OperatorLogEntry) -> tuple[str, str] | None:
        """The title and the secret that the form behind `entry` showed, if it showed one and that still works."""
        return None

    def _repeated(self, request: HttpRequest, actor: Actor, entry: OperatorLogEntry) -> HttpResponse:
        back = links.to(f"{self.opts.app_label}_{self.opts.model_name}_changelist", **self.list_query(entry))
        self.message_user(request, "This form was sent before, so nothing more was changed.")
        if timezone.now() - entry.created_at < SECRET_REPEATED_FOR and (shown := self.secret_of(actor, entry)):
            return show_secret(request, *shown, back=back)
        return redirect(back)

    def list_query(self, entry: OperatorLogEntry) -> dict[str, Any]:
        """The filter of the list to go back to."""
        return {}


def revoked_note(tokens: Iterable[Token]) -> str:
    """A sentence to append to a message, or nothing."""
    prefixes = ", ".join(token.prefix for token in tokens)
    return f" Tokens that they made are revoked: {prefixes}." if prefixes else ""
