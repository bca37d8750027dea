"""Taking over a data directory that the original system wrote, in place. Its objects and tables are only read."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from cas.errors import NotFound
from cas.local.files import replace_file
from cas.local.store import LocalStore
from cas.models import Project
from cas.system.durability import locked
from sciencediscovery.maintenance.adoption.objects import ObjectAdopter
from sciencediscovery.maintenance.adoption.original import OriginalStore
from sciencediscovery.maintenance.adoption.report import Adopted
from sciencediscovery.maintenance.adoption.runs import index_runs


def adopt(project: Project, data_dir: Path, progress: Callable[[str], None] = lambda _text: None) -> Adopted:
    """Safe to interrupt and to repeat. A repeat adds what is new, and does not bring back what was deleted."""
    store, report = LocalStore(data_dir), Adopted()
    with (
        locked(data_dir),
        closing(OriginalStore(store)) as original,
        closing(ObjectAdopter(project, store, report)) as adopter,
    ):
        if not original.has_refs and not original.legacy_folder.is_dir():
            message = f"The original system wrote nothing in {data_dir}. Give its data directory with --data-dir."
            raise NotFound("NOTHING_TO_ADOPT", message)
        last = 0
        for move in original.moves(report):
            progress(f"Adopting refs: {report.objects:,} objects checked")
            adopter.add(move)
            last = max(last, move.number)
        adopter.flush()
        progress("Pinning what no ref reaches")
        adopter.pin_unreached()
        adopter.pin_legacy()
        index_runs(project, original, report, progress)
        replace_file(store.watermark, str(max(last, original.adopted_up_to)).encode())
    report.not_read = sorted(set(os.listdir(data_dir)) - {"versioning", "cas"})
    return report
