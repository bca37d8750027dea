"""The operations on artifacts and audit records."""
