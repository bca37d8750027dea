"""What the `api` and `admin` of every app share."""
