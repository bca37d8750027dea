"""Finding the turn where something first appeared."""
