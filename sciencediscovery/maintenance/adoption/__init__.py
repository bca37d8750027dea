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
from sciencediscovery.maintenance.adoption.objects import Claims
from sciencediscovery.maintenance.adoption.original import WATERMARK, Original
from sciencediscovery.maintenance.adoption.report import Adopted
from sciencediscovery.maintenance.adoption.runs import index_runs


def adopt(project: Project, data_dir: Path, progress: Callable[[str], None] = lambda _text: None) -> Adopted:
    """Safe to interrupt and to repeat. A repeat takes what the original has added, and revives nothing deleted."""
    store, report = LocalStore(data_dir), Adopted()
    with locked(data_dir), closing(Original(store)) as original, closing(Claims(project, store, report)) as claims:
        if not original.has_refs and not original.legacy_folder.is_dir():
            message = f"The original system wrote nothing in {data_dir}. Give its data directory with --data-dir."
            raise NotFound("NOTHING_TO_ADOPT", message)
        last = 0
        for move in original.moves(report):
            progress(f"Adopting refs: {report.objects:,} objects checked")
            claims.take(move)
            last = max(last, move.number)
        claims.flush()
        progress("Pinning what no ref reaches")
        claims.pin_unreached()
        claims.pin_legacy()
        index_runs(project, original, report, progress)
        replace_file(store.root / WATERMARK, str(max(last, original.adopted_up_to)).encode())
    report.not_read = sorted(set(os.listdir(data_dir)) - {"versioning", "cas"})
    return report
