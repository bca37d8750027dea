"""The operations on records, refs, runs and evaluations."""
