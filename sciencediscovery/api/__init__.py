"""The REST API: one view for each route that `sciencediscovery.operations` declares, and the byte routes."""
