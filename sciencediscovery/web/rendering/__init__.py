"""Stored text, messages and files as safe HTML."""
