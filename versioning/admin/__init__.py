"""The pages of runs, turns, files, records and refs."""

from versioning.admin import files, objects, refs, runs, timeline, turn

__all__ = ["files", "objects", "refs", "runs", "timeline", "turn"]
