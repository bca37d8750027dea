"""Who may do what: tokens for programs, and memberships for people."""
