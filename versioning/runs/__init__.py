"""Runs and their turns: committing, finding, reading and scoring them."""
