"""Looking after a store: running jobs, tracing damage, deleting, and measuring."""
