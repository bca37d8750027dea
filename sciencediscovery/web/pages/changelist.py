"""The list page of a `BrowserAdmin`: which query parameters it obeys, and how it is paged."""

from typing import Any, NamedTuple

from django import forms
from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest

from cas.models import Project
from sciencediscovery.web import paging


class _SearchForm(forms.Form):
    # Each word adds a condition to the query, and SQLite refuses a query that has a thousand.
    q = forms.CharField(required=False, max_length=200)


class FilterMenu(NamedTuple):
    label: str
    choices: list[Any]


class BrowserChangeList(ChangeList):
    search_form_class = _SearchForm

    def get_filters_params(self, params: Any = None) -> Any:
        """Only the parameters of `list_filter`. Others are ignored, as on every page.

        Django would filter by any column, so `?secret_hash__startswith=` would reveal a hash digit by digit.
        """
        declared = {_parameter_of(list_filter) for list_filter in self.list_filter}
        return {name: values for name, values in super().get_filters_params(params).items() if name in declared}

    def get_results(self, request: HttpRequest) -> None:
        """Pages by `?page=`, like our other lists. Links that sort or filter go back to the first page."""
        self.filter_params.pop("page", None)
        self.page = paging.by_number(request, self.queryset, self.list_per_page)
        self.result_list = list(self.page)
        self.result_count = self.page.paginator.count

    def filter_menus(self) -> list[FilterMenu]:
        menus = []
        for spec in self.filter_specs:
            choices = list(spec.choices(self))
            chosen = next((choice["display"] for choice in choices if choice["selected"]), "Unknown")
            menus.append(FilterMenu(f"{str(spec.title).capitalize()}: {chosen}", choices))
        return menus

    def kept_by_search(self) -> dict[str, Any]:
        """The filters and the order, which the search form sends again as hidden fields."""
        return {name: value for name, value in self.params.items() if name not in (SEARCH_VAR, "page")}


def _parameter_of(list_filter: Any) -> str:
    """An entry of `list_filter` is a `SimpleListFilter`, or the name of a field that is a boolean or has choices."""
    if isinstance(list_filter, str):
        return f"{list_filter}__exact"
    return str(list_filter.parameter_name)


class ProjectFilter(admin.SimpleListFilter):
    """Filters by `?project=NAME`. Django's filter for a foreign key would list the name of every project."""

    title = parameter_name = "project"
    name_field = "project__name"

    def projects(self, request: HttpRequest) -> QuerySet[Project]:
        """The projects to offer to this user."""
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return list(self.projects(request).order_by("name").values_list("name", "name"))

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.value():
            return queryset
        return queryset.filter(**{self.name_field: self.value()})
