"""Bytes in an S3-compatible bucket, beside a PostgreSQL database.

A key is written once and never used again, since a DELETE that timed out may still land later. A key lives for as
long as a row names it: an `Object`, or an `Upload` that a writer has yet to admit. `docs/cluster.md` has the protocol.
"""
