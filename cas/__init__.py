"""Content-addressed bytes, and the rows that say which project holds them."""
