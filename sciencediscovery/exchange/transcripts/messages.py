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
    request = next(filter(None, (mapping(root.get(key)) for key in _REQUEST_KEYS)), root)
    response = mapping(mapping(root.get("response")).get("body") or root.get("response")) or root
    asked, answered = dialects.history_of(request), _messages_of(response, is_root=response is root)
    if not any(map(is_message, asked + answered if dialects.history_key(request) else answered)):
        raise Invalid(
            "UNKNOWN_TRANSCRIPT",
            f"{place} is no transcript. Expected ATIF with 'steps', a list of messages that have a 'role', "
            "or an object with such a list under 'messages', 'input', 'history' or 'output'.",
        )
    run = _described(root, request, response)
    for group in dialects.grouped(asked):
        _add(run, group)
    groups = list(dialects.grouped(answered))
    if len(groups) == 1 and dialects.is_from_model(groups[0][0]) and response is not root:
        run.add_reply(response, groups[0], run.add_time(_time_of(response)))
    else:
        # A rollout: one response stands for many model calls, and so do its time and its counts.
        run.tokens = dialects.usage_of(response)
        run.add_time(_time_of(response))
        for group in groups:
            _add(run, group)
    run.settle()
    return run


def _messages_of(response: Json, *, is_root: bool) -> list[Any]:
    has_reply = response.get("choices") or isinstance(response.get("output"), list)
    return dialects.reply_messages(response) if has_reply or (not is_root and "content" in response) else []


def _described(root: Json, request: Json, response: Json) -> SourceRun:
    metadata = mapping(root.get("metadata"))
    agent = root.get("agent") or metadata.get("agent_info")
    run = SourceRun(
        "messages",
        agent=name_of(mapping(agent).get("name", agent)),
        session=name_of(root.get("session_id")),
        settings={key: request[key] for key in _SETTINGS if request.get(key) is not None},
        history_key="input" if "input" in request and "messages" not in request else "messages",
        details={
            key: value
            for key, value in root.items()
            if key not in _SETTINGS
            and (isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_DETAIL))
        },
    )
    if model := request.get("model") or response.get("model") or root.get("model"):
        run.settings["model"] = model
    for holder in (root, metadata):
        for key in ("started_at", "finished_at"):
            run.add_time(holder.get(key))
    run.add_rewards(root)
    return run


def _add(run: SourceRun, group: list[Any]) -> None:
    first = group[0]
    time = run.add_time(_time_of(mapping(first)))
    if dialects.is_from_model(first):
        run.add_reply(first if len(group) == 1 and dialects.role_of(first) else {"output": group}, group, time)
    elif results := dialects.results_in(first):
        run.add_results(first, results)
    elif first is not None:
        run.add_input(first)


def _time_of(holder: Json) -> Any:
    return next((holder[key] for key in _TIME_KEYS if holder.get(key)), None)
