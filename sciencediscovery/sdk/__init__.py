"""The Python SDK: one recorder over two backends, embedded and HTTP."""
