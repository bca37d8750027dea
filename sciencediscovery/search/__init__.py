"""Finding things in runs: text, tools, paths, artifacts and digests, and the first turn at which two runs differ.

The tables here are derived from the records, and keep nothing alive. They are never filled as part of a commit. A
server fills them with `indexing.index_some` when it is idle, and a search first indexes any turns that are left.
"""
