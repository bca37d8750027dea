"""Bundles: chosen versions in one file that can be checked without a store. Nothing here imports Django."""
