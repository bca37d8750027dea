"""The backend for a data directory on this machine."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from cas.blobs import Blob
from cas.references import Ref
from sciencediscovery import name_clashes
from sciencediscovery.protocol import Operation, Result, Role, parse, subject_of

if TYPE_CHECKING:
    from sciencediscovery.store.opening import Store
    from sciencediscovery.web.caller import Caller

T = TypeVar("T")


class EmbeddedBackend:
    """Calls the handlers in this process. Whoever can open the directory has every role.

    Django is started on first use. With `create`, so is a new store, unless that use is to verify or maintain one.
    """

    def __init__(self, data_dir: Path, project: str, *, create: bool) -> None:
        self._data_dir = data_dir
        self._create = create
        self._store: Store | None = None
        self.project = project

    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        # Validated as the server would, so that both backends refuse the same things.
        valid = parse(type(operation), msgspec.structs.asdict(operation))
        if subject_of(type(operation)) == "maintenance":
            self._open(create=False)
        return self.run(lambda caller: caller.call(valid, blobs))

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return self.run(lambda caller: caller.fetch(refs))

    def perform_job(self, number: int, watcher: Callable[[int, int], None] | None) -> bool:
        """Run a queued job in this process. Returns False if another worker has taken it."""

        def perform() -> bool:
            from sciencediscovery.maintenance.job_runner import perform_one

            return perform_one(number, watcher)

        return self.store.run(perform)

    def run(self, work: Callable[["Caller"], T]) -> T:
        return self.store.run(lambda: work(self._caller))

    @property
    def store(self) -> "Store":
        return self._open(create=self._create)

    def _open(self, *, create: bool) -> "Store":
        if self._store is None:
            name_clashes.require("artifacts")
            from sciencediscovery.store.opening import Store

            self._store = Store(self._data_dir, create=create)
        return self._store

    @cached_property
    def _caller(self) -> "Caller":
        from sciencediscovery.access.accounts import get_project
        from sciencediscovery.web.caller import Caller

        return Caller("local", get_project(self.project), Role.MAINTAINER, is_operator=True)
