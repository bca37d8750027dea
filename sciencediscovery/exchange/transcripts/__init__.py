"""Runs in other formats: importing ATIF, OpenAI and Anthropic transcripts, and exporting ATIF."""
