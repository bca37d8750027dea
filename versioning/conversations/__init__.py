"""What a model was sent and what it said: the shapes of messages, and the transcript of a run."""
