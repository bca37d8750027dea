"""The artifact catalog, provenance, audit records and bundles."""
