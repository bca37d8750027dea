"""Runs as OCI image layouts.

`contents` is the store's end, and needs Django. The rest runs wherever the files are, over any backend.
"""
