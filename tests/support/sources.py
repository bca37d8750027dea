"""An object source for tests that need no store."""


class Memory:
    """A source that notes what is read from it."""

    def __init__(self):
        self.blobs, self.read = {}, []

    def add(self, blob):
        self.blobs[blob.ref] = blob

    def fetch(self, refs):
        self.read += refs
        return (self.blobs[ref] for ref in refs)
