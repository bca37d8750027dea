"""A small data-analysis agent, to have something to look at. Its model is a script; its tools really run."""
