"""Running a server: `serve`, the job worker, the health check, metrics, logs and our versions of Django's commands."""
