"""The Python SDK: `sd.connect`, `Project`, `Run` and `Turn`. They work alike on a data directory and on a server."""
