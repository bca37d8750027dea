"""Opening a store in this process, setting it up, and moving it to PostgreSQL and S3."""
