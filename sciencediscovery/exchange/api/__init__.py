"""The operations and REST routes of imports and exports."""
