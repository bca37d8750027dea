"""Runs as OCI image layouts.

Only `contents` needs Django: it runs in the store. The other modules run where the layout's files are, which may be in
the SDK of a client, and reach the store through a backend.
"""
