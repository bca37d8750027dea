"""What differs between two things. Nothing here imports Django, and equal parts are skipped by their digests.

- `lines.diff_text(old, new)`: a line diff of two strings.
- `values.diff_values(old, new)` and `values.diff_slots(reader, old, new)`: changes by path between two payloads.
- `lists.Lists(source).stretches(old, new)`: the items that were removed and added between two stored lists.
- `files.diff_trees(source, old, new)` and `files.diff_contents(source, old, new)`: files, with line diffs of text.
- `comparison.compare(source, old, new)`: all of these together, for two turns or any two objects.
"""
