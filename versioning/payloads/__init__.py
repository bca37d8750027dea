"""Payloads: what users give us, kept exactly and stored once.

A record holds a payload in a *slot*, which is one of these:

- a string: the value's JSON text, when that is short;
- a reference to bytes: UTF-8 text if the value is a string, else its JSON text;
- a reference to a `PayloadList`, `PayloadMap` or `PayloadRef` record, which holds further slots;
- anything else: the value itself, as the original system wrote it.
"""
