"""The blob store of a data directory."""
