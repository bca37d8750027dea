"""Promises of the whole product, which no one package keeps alone."""
