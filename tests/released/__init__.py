"""A data directory from each release, which every later one must open whole. Never rewrite one that is released.

`python -m tests.released` writes this version's.
"""
