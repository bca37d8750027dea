"""Jobs, damage, storage, the operators' log and deleting. Their forms perform the same operations as the API."""

from sciencediscovery.maintenance.admin import deletion, jobs, log, reports, storage

__all__ = ["deletion", "jobs", "log", "reports", "storage"]
