"""The base of our `ModelAdmin`s and of their forms."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from django import forms
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db.models import Field, Model
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from cas.errors import Forbidden, Invalid, NotFound
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.changelist import BrowserChangeList
from sciencediscovery.web.pages.routing import user_of, with_caller
from versioning.records.jsontext import printable

Row = TypeVar("Row", bound=Model)

# These two classes are generic in django-stubs, but cannot be subscripted at run time.
if TYPE_CHECKING:

    class _ModelAdmin(admin.ModelAdmin[Row]): ...

    class _ModelForm(forms.ModelForm[Any]): ...
else:

    class _ModelAdmin(admin.ModelAdmin, Generic[Row]): ...

    _ModelForm = forms.ModelForm


class Tab(NamedTuple):
    label: str
    url: str
    is_current: bool
    alerts: int = 0  # Shown as a red badge.


class BrowserForm(_ModelForm):
    """The form of a `BrowserAdmin`. It only validates: the admin's `save_model` passes its values to a service."""

    user: User  # Who is filling it in.


class BrowserAdmin(_ModelAdmin[Row]):
    """A `ModelAdmin` with our frame and error pages, whose rights come from roles and not from Django's permissions.

    It has no bulk actions, and no delete view, because the ORM's cascade would bypass the services. It writes no
    `LogEntry`: that history would miss whatever the command and the API do, and would keep the names of deleted things.
    """

    route: str  # Where its pages are, under /admin/.
    title: str
    description = ""  # Shown above the list.
    add_label = ""  # The heading and the button of the add form.
    empty_text = "Nothing here yet."
    role_required = "This needs an admin."  # The message when `has_view_permission` refuses.
    not_found_code = "PAGE_NOT_FOUND"

    actions = None
    empty_value_display = "—"
    list_per_page = 50
    preserve_filters = False
    show_facets = admin.ShowFacets.NEVER

    def has_view_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        """Every view of this admin needs it, and it is checked before any row is looked up."""
        return False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        return False

    def log_addition(self, request: HttpRequest, obj: Row, message: Any) -> Any:
        return None

    def log_change(self, request: HttpRequest, obj: Row, message: Any) -> Any:
        return None

    def get_urls(self) -> list[URLPattern]:
        return [
            self.url("", self.changelist_view, "changelist", methods=("GET",)),
            self.url("add/", self.add_view, "add"),
            self.url("<str:object_id>/", self.change_view, "change"),
        ]

    def url(
        self, route: str, view: Callable[..., HttpResponse], name: str, methods: tuple[str, ...] = ("GET", "POST")
    ) -> URLPattern:
        """A route to `view(request, **route_values)`, named `admin:<app>_<model>_<name>`."""

        def answer(request: HttpRequest, caller: Caller, **values: str) -> HttpResponse:
            if not self.has_view_permission(request):
                raise Forbidden("ROLE_REQUIRED", self.role_required)
            try:
                response = view(request, **values)
            except PermissionDenied:
                raise Forbidden("ROLE_REQUIRED", "Your role does not allow this, or it cannot be changed.") from None
            if isinstance(response, TemplateResponse):
                # Templates run queries too. Rendering here lets a failure among them become our error page.
                shared = {"caller": caller, "model_admin": self, "section_tabs": self.get_tabs(request)}
                response.context_data = (response.context_data or {}) | shared
                response.content = printable(response.rendered_content)
            return response

        full_name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(route, self.admin_site.admin_view(with_caller(answer, None, methods)), name=full_name)

    def get_tabs(self, request: HttpRequest) -> list[Tab]:
        return []

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Row:
        """A row that `get_queryset` hides gives the same 404 as one that does not exist."""
        if row := super().get_object(request, object_id):
            return row
        raise NotFound(self.not_found_code, f"There is no such {self.opts.verbose_name}, or it is not yours.")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[BrowserChangeList]:
        return BrowserChangeList

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        try:
            return super().get_changelist_instance(request)
        except IncorrectLookupParameters:
            raise Invalid("INVALID_REQUEST", "A filter has a value that it does not offer.") from None

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        """The add form stands beside the list, and posts to the add view."""
        context: dict[str, Any] = {"title": self.title}
        if self.has_add_permission(request):
            context["add_form"] = self.get_form(request)(initial=self.get_changeform_initial_data(request))
        return super().changelist_view(request, context | (extra_context or {}))

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        """Only the project comes from the URL. Django would let a link tick any box, such as `?is_superuser=1`."""
        return {"project": request.GET.get("project")}

    def get_form(self, request: HttpRequest, obj: Row | None = None, change: bool = False, **kwargs: Any) -> Any:  # noqa: FBT002
        form: Any = super().get_form(request, obj, change, **kwargs)
        form.user = user_of(request)  # Django makes a new class for each call, so no other request sees this.
        return form

    def formfield_for_dbfield(self, db_field: "Field[Any, Any]", request: HttpRequest, **kwargs: Any) -> Any:
        """Plain widgets. The admin's own need its scripts and stylesheets, which our frame does not load."""
        return db_field.formfield(**kwargs)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if context["original"] is None:
            context["title"] = self.add_label
        response = super().render_change_form(request, context, *args, **kwargs)
        if context["errors"]:
            response.status_code = 400
        return response
