"""Bytes in an S3-compatible bucket, beside a PostgreSQL database.

A key is written once and never used again, since a DELETE that timed out may still land later. A key is kept for as
long as a row names it: an `Object`, or the `Upload` of a write in progress. `docs/cluster.md` has the protocol.

`bucket` makes the requests, `reader` reads objects, `batch` writes them, and `uploads` keeps track of keys that no
object names. `versions` deletes what a bucket with versioning keeps. `store` puts these together as a
`BlobStore`.
"""
