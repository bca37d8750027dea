"""Moving runs and artifacts in and out: OCI layouts, bundles and transcripts."""
