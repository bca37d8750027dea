"""Reading OpenAI chat, OpenAI Responses and Anthropic message lists, bare or inside a request, response or rollout."""

from typing import Any

from cas.errors import Invalid
from sciencediscovery.exchange.transcripts.source import SourceRun, name_of
from versioning.conversations import dialects
from versioning.conversations.dialects import Json, mapping

_REQUEST_KEYS = ("responses_create_params", "request", "body")
_SETTINGS = ("model", "system", "instructions", "tools", "functions", "tool_choice", "temperature", "top_p", "seed")
_TIME_KEYS = ("timestamp", "created_at", "created")
_LONGEST_DETAIL = 1_000


def is_message(value: Any) -> bool:
    return bool(dialects.role_of(value) or dialects.is_from_model(value) or dialects.results_in(value))


def read_messages(document: Any, place: str) -> SourceRun:
    root = mapping({"messages": document} if isinstance(document, list) else document)
    request, response = _request_in(root), _response_in(root)
    request_messages = dialects.history_of(request)
    response_messages = _messages_of(response, is_root=response is root)
    candidates = request_messages + response_messages if dialects.history_key(request) else response_messages
    if not any(map(is_message, candidates)):
        raise Invalid(
            "UNKNOWN_TRANSCRIPT",
            f"{place} is no transcript. Expected ATIF with 'steps', a list of messages that have a 'role', "
            "or an object with such a list under 'messages', 'input', 'history' or 'output'.",
        )
    run = _empty_run(root, request, response)
    for group in dialects.grouped(request_messages):
        _add_group(run, group)
    groups = list(dialects.grouped(response_messages))
    if len(groups) == 1 and dialects.is_from_model(groups[0][0]) and response is not root:
        run.add_reply(response, groups[0], run.add_time(_time_of(response)))
    else:
        # In a rollout one response covers many model calls, so its time and token counts go on the run, not on a turn.
        run.tokens = dialects.usage_of(response)
        run.add_time(_time_of(response))
        for group in groups:
            _add_group(run, group)
    run.flush_pending()
    return run


def _request_in(root: Json) -> Json:
    """The request that a document wraps, or else the document itself."""
    for key in _REQUEST_KEYS:
        if request := mapping(root.get(key)):
            return request
    return root


def _response_in(root: Json) -> Json:
    """The response that a document wraps, or else the document itself. A batch result has it under `body`."""
    response = root.get("response")
    return mapping(mapping(response).get("body") or response) or root


def _messages_of(response: Json, *, is_root: bool) -> list[Any]:
    has_reply = response.get("choices") or isinstance(response.get("output"), list)
    return dialects.reply_messages(response) if has_reply or (not is_root and "content" in response) else []


def _empty_run(root: Json, request: Json, response: Json) -> SourceRun:
    """A run with the document's settings, times and rewards, but no messages yet."""
    metadata = mapping(root.get("metadata"))
    agent = root.get("agent") or metadata.get("agent_info")
    run = SourceRun(
        "messages",
        agent=name_of(mapping(agent).get("name", agent)),
        session=name_of(root.get("session_id")),
        settings={key: request[key] for key in _SETTINGS if request.get(key) is not None},
        history_key="input" if "input" in request and "messages" not in request else "messages",
        details={key: value for key, value in root.items() if key not in _SETTINGS and _is_detail(value)},
    )
    if model := request.get("model") or response.get("model") or root.get("model"):
        run.settings["model"] = model
    for holder in (root, metadata):
        for key in ("started_at", "finished_at"):
            run.add_time(holder.get(key))
    run.add_rewards(root)
    return run


def _is_detail(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_DETAIL)


def _add_group(run: SourceRun, group: list[Any]) -> None:
    """A group is one message, or all the items of one reply in the Responses dialect."""
    first = group[0]
    time = run.add_time(_time_of(mapping(first)))
    if dialects.is_from_model(first):
        is_one_message = len(group) == 1 and dialects.role_of(first)
        reply = first if is_one_message else {"output": group}
        run.add_reply(reply, group, time)
    elif results := dialects.results_in(first):
        run.add_results(first, results)
    elif first is not None:
        run.add_input(first)


def _time_of(holder: Json) -> Any:
    return next((holder[key] for key in _TIME_KEYS if holder.get(key)), None)
