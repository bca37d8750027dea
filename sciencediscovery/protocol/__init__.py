"""Everything that a client can ask of a store, declared once.

An operation is a struct with a route, a role and a result type. The REST API, its OpenAPI schema
and both SDK backends are derived from it. A handler in some app's `api` performs it.
Nothing here imports Django.
"""

import enum
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Annotated, Any, ClassVar, Generic, TypeVar, get_args

import msgspec

from cas import limits
from cas.errors import Invalid

Result = TypeVar("Result")
Item = TypeVar("Item")
Op = TypeVar("Op", bound=msgspec.Struct)

_ONE_LINE = r"^[^\x00-\x1f\ud800-\udfff]*$(?!\n)"
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_CHARACTERS, pattern=_ONE_LINE)]
Line = Annotated[str, msgspec.Meta(max_length=limits.LINE_CHARACTERS, pattern=_ONE_LINE)]
Text = Annotated[str, msgspec.Meta(max_length=limits.TEXT_CHARACTERS, pattern=r"^[^\x00\ud800-\udfff]*$")]
Number = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=limits.PAGE_ITEMS)]


class Role(enum.StrEnum):
    """Within a project, each role includes those before it. An operator stands outside projects."""

    READER = "reader"
    WRITER = "writer"
    MAINTAINER = "maintainer"
    OPERATOR = "operator"


class Operation(msgspec.Struct, Generic[Result], forbid_unknown_fields=True):
    # "METHOD path". The path is under `/api/v1/projects/{project}/`, or under `/api/v1` if it starts with a slash.
    # Fields that the path does not name go in the query of a GET, and otherwise in the body.
    route: ClassVar[str]
    # The least role that may call it. With None, any valid caller may, and the handler checks their rights.
    role: ClassVar[Role | None] = Role.READER
    # Whether objects may come along, to be stored in the same transaction.
    carries_objects: ClassVar[bool] = False


class Page(msgspec.Struct, Generic[Item]):
    results: list[Item]
    next: Annotated[str | None, msgspec.Meta(description="The `cursor` of the next page, if there is one.")]


class Listing(Operation[Page[Item]], kw_only=True):
    cursor: Line | None = None
    limit: PageSize = 200


@cache
def result_type(kind: type[Operation[Any]]) -> Any:
    """The `Result` that an operation was declared with."""
    base = kind.__orig_bases__[0]  # type: ignore[attr-defined]
    return Page[get_args(base)[0]] if issubclass(kind, Listing) else get_args(base)[0]  # type: ignore[misc]


def subject_of(kind: type[Operation[Any]]) -> str:
    """The module that declares an operation, such as `runs`. It is also the operation's tag in the OpenAPI schema."""
    return kind.__module__.rpartition(".")[2]


def parse(kind: type[Op], fields: Any, *, strict: bool = True) -> Op:
    """Validate an operation's fields. Without `strict`, numbers may be text, as they are in a URL."""
    try:
        return msgspec.convert(fields, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise Invalid("INVALID_REQUEST", f"{error}.") from None


def all_operations() -> Iterator[type[Operation[Any]]]:
    for module in pkgutil.iter_modules(__path__):
        for value in vars(import_module(f"{__name__}.{module.name}")).values():
            if isinstance(value, type) and "route" in vars(value) and value.__module__.endswith(f".{module.name}"):
                yield value


def every(call: Callable[[Listing[Item]], Page[Item]], listing: Listing[Item]) -> Iterator[Item]:
    """The items of all pages."""
    while True:
        page = call(listing)
        yield from page.results
        if page.next is None:
            return
        listing = msgspec.structs.replace(listing, cursor=page.next)


def from_row(row: object, kind: type[Item], **given: Any) -> Item:
    """A result struct whose other fields are the row's attributes of the same names."""
    names = kind.__struct_fields__  # type: ignore[attr-defined]
    return kind(**{name: getattr(row, name) for name in names if name not in given}, **given)
