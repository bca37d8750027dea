"""Records, payloads, workspace trees, refs and runs, on top of `cas`."""
