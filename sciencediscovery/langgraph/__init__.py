"""A LangGraph checkpointer that stores each message once, and shows threads as runs. See `docs/langgraph.md`."""

try:
    from sciencediscovery.langgraph.saver import Checkpointer
except ModuleNotFoundError as error:
    error.add_note("The checkpointer needs an extra: pip install 'sciencediscovery[langgraph]'")
    raise

__all__ = ["Checkpointer"]
