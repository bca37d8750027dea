"""The processes of `sciencediscovery serve`, with their health check, metrics and logs."""
