"""The operations and REST routes on stored bytes."""
