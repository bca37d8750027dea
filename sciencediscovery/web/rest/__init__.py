"""The REST API: a view for each route that `sciencediscovery.protocol` declares, and the base of all API views."""
