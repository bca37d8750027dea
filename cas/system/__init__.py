"""What the store needs from the operating system: syncs, locks, read-ahead and worker processes."""
