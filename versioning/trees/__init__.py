"""Workspace trees: one `WorkspaceTree` record for each directory."""
