"""What differs between two things. Nothing here imports Django, and equal parts are skipped by their digests.

- `lines.diff_text(old, new)`: a line diff of two strings.
- `values.diff_values(old, new)` and `values.diff_slots(reader, old, new)`: changes by path between two payloads.
- `messages.diff_messages(reader, old, new)`: messages added, removed and changed between two lists' slots.
- `files.diff_trees(source, old, new)` and `files.diff_contents(source, old, new)`: files, with line diffs of text.
"""
