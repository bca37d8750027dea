"""Turning what happens in a run into records. The SDK, plain JSON and imports all use this one recorder."""
