"""Finding things in runs: text, tools, paths, artifacts and digests, and the turn at which two runs part.

The tables here follow from the records and keep nothing alive. They are filled after turns are committed, and never
as part of a commit: by `indexing.index_some` when a server is idle, and by whoever asks first.
"""
