"""Reading ATIF 1.0 to 1.8. Its steps become messages in the OpenAI chat dialect."""

import re
from pathlib import Path
from typing import Any

from cas import limits
from cas.errors import Invalid
from sciencediscovery.exchange.transcripts.files import SideFiles
from sciencediscovery.exchange.transcripts.source import Score, SourceRun, name_of
from versioning.conversations import dialects
from versioning.conversations.dialects import Json, mapping, mappings
from versioning.records import jsontext

_ROLES = {"system": "system", "user": "user", "agent": "assistant", "assistant": "assistant"}
_DETAILS = ("schema_version", "trajectory_id", "notes", "final_metrics", "extra")


def is_atif(value: Any) -> bool:
    document = mapping(value)
    return str(document.get("schema_version")).upper().startswith("ATIF") or {"steps", "agent"} <= document.keys()


class AtifReader:
    """Reads one trajectory with its continuations and subagents. A file that is named twice is read once."""

    def __init__(self, files: SideFiles, path: Path | None) -> None:
        self._files = files
        self._visited = {path}
        self._subagents: dict[Path, SourceRun] = {}

    def read(self, document: Any, place: str, base: Path | None, depth: int = 0) -> SourceRun:
        """`place` names the document in error messages. `base` is the folder that its paths are relative to."""
        limits.check(depth, limits.SUBAGENT_DEPTH, "Depth of subagents")
        steps = _steps_of(document, place)
        agent = mapping(document.get("agent"))
        settings = {"model": agent.get("model_name"), "tools": agent.get("tool_definitions")}
        run = SourceRun(
            "atif",
            agent=name_of(agent.get("name") or document.get("agent")),
            session=name_of(document.get("session_id")),
            settings={key: value for key, value in settings.items() if value},
            details={"agent": {key: agent[key] for key in ("version", "extra") if key in agent}},
        )
        while True:
            self._read_document(run, document, steps, place, base, depth)
            path = self._continuation(document.get("continued_trajectory_ref"), base)
            if not path:
                break
            document, place, base = self._files.document(path), path.name, path.parent
            steps = _steps_of(document, place)
            if steps and steps[0].get("is_copied_context") is True:
                run.clear_history()  # From here on, the model sees only the copied steps.
        run.flush_pending()
        if not run.children:  # A run's totals include the tokens of its subagents, which count their own.
            totals = mapping(run.details.get("final_metrics"))
            run.tokens = dialects.usage_of({"usage": {key.removeprefix("total_"): totals[key] for key in totals}})
        return run

    def _read_document(
        self, run: SourceRun, document: Json, steps: list[Json], place: str, base: Path | None, depth: int
    ) -> None:
        """Add the steps, subagents and scores of the trajectory's first file, or of one of its continuations."""
        run.details |= {key: document[key] for key in _DETAILS if document.get(key) is not None}
        embedded: dict[str, SourceRun] = {}
        for index, inner in enumerate(mappings(document.get("subagent_trajectories")), 1):
            run.children.append(self.read(inner, f"Subagent {index} in {place}", base, depth + 1))
            embedded.setdefault(str(inner.get("trajectory_id", index)), run.children[-1])
        for step in steps:
            results = _results_of(step)
            self._read_step(run, step, results, base)
            for result in results:
                named = result.get("subagent_trajectory_ref")
                for ref in mappings(named if isinstance(named, list) else [named]):
                    child = embedded.get(str(ref.get("trajectory_id"))) or self._read_subagent_file(
                        run, ref, base, depth
                    )
                    if child and run.turns:
                        run.turns[-1].children.append(child)
        extra = mapping(document.get("extra"))
        for holder in (document, extra, mapping(mapping(document.get("final_metrics")).get("extra"))):
            run.add_rewards(holder)
        run.scores += _exported_scores(extra, run)

    def _read_step(self, run: SourceRun, step: Json, results: list[Json], base: Path | None) -> None:
        role, is_copy = _role_of(step), step.get("is_copied_context") is True
        time = None if is_copy else run.add_time(step.get("timestamp"))
        message = {
            "role": role,
            "content": self._with_stored_media(step.get("message", ""), base),
            **_model_fields(step),
        }
        is_turn = role == "assistant" and not is_copy
        if is_turn:
            run.add_reply(_reply(step, message), [message], time)
        else:
            run.add_input(message)
        if mapping(mapping(step.get("extra")).get("context_management")).get("boundary") == "replace":
            run.clear_history()
        for result in results:
            call_id, content = result.get("source_call_id"), self._with_stored_media(result.get("content"), base)
            if call_id is None and content is None:
                continue
            # A result that answers no call, such as a terminal's output, becomes a message from the user.
            speaker = {"role": "user"} if call_id is None else {"role": "tool", "tool_call_id": call_id}
            answer = {**speaker, "content": "" if content is None else content}
            is_error = mapping(result.get("extra")).get("is_error") is True
            if not is_turn:
                run.add_input(answer)
            elif call_id is not None:
                run.add_results(answer, [(call_id, answer["content"], is_error)])
            else:
                run.add_results(answer, [])
                run.add_observation(content, is_error=is_error)

    def _with_stored_media(self, content: Any, base: Path | None) -> Any:
        """`content`, with a reference to its bytes at `source.content` in each media part whose file we can read."""
        if not isinstance(content, list):
            return content
        parts = []
        for part in content:
            source, kind = mapping(mapping(part).get("source")), mapping(part).get("type")
            path, ref = source.get("path"), None
            if kind in ("image", "audio") and isinstance(path, str) and not path.startswith("data:"):
                ref = self._files.media(path, base, kind)
            parts.append(part | {"source": source | {"content": ref}} if ref else part)
        return parts

    def _read_subagent_file(self, run: SourceRun, ref: Json, base: Path | None, depth: int) -> SourceRun | None:
        name = ref.get("trajectory_path")
        if not isinstance(name, str):
            name = str(ref.get("trajectory_id") or ref.get("session_id"))
            self._files.note("subagent", name, "is absent: it is not embedded, and no file is named")
        elif path := self._files.find(name, base, "subagent file"):
            if path not in self._visited:
                self._visited.add(path)
                self._subagents[path] = self.read(self._files.document(path), path.name, path.parent, depth + 1)
                run.children.append(self._subagents[path])
            if path not in self._subagents:
                self._files.note("subagent file", name, "leads back to a file that is already being read")
            return self._subagents.get(path)
        return None

    def _continuation(self, name: Any, base: Path | None) -> Path | None:
        """The file that continues a trajectory, unless there is none or it has been read already."""
        if not isinstance(name, str) or not name:
            return None
        path = self._files.find(name, base, "continuation")
        if not path:
            return None
        if path in self._visited:
            self._files.note("continuation", name, "leads back to a file that is already being read")
            return None
        self._visited.add(path)
        return path


def _steps_of(document: Any, place: str) -> list[Json]:
    version, steps = str(mapping(document).get("schema_version")), mapping(document).get("steps")
    if re.match(r"ATIF-v?(?!1\b)[0-9]", version, re.IGNORECASE):
        raise Invalid("UNKNOWN_TRANSCRIPT", f"{place} is {version[:40]!r}. This release reads ATIF 1.")
    if not isinstance(steps, list):
        raise Invalid("INVALID_TRANSCRIPT", f"{place} has no list of 'steps'.")
    for number, step in enumerate(steps, 1):
        if step and not _role_of(mapping(step)):
            raise Invalid("INVALID_TRANSCRIPT", f"{place}: step {number} needs a 'source' of system, user or agent.")
    return [step for step in steps if step]


def _role_of(step: Json) -> str | None:
    return _ROLES.get(str(step.get("source")).strip().lower())


def _results_of(step: Json) -> list[Json]:
    """A step's results, also from files that give a bare list or value in place of `{"results": [...]}`."""
    observation = step.get("observation")
    results = observation.get("results") if isinstance(observation, dict) else observation
    listed = results if isinstance(results, list) else [results]
    return [result if isinstance(result, dict) else {"content": result} for result in listed]


def _model_fields(step: Json) -> Json:
    calls = [
        {
            "id": call.get("tool_call_id"),
            "type": "function",
            "function": {"name": call.get("function_name"), "arguments": _as_text(call.get("arguments", {}))},
        }
        for call in mappings(step.get("tool_calls"))
    ]
    fields = {"reasoning_content": step.get("reasoning_content"), "tool_calls": calls}
    return {key: value for key, value in fields.items() if value}


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else jsontext.dump(arguments).decode()


def _reply(step: Json, message: Json) -> Json:
    fields = {"model": step.get("model_name"), "choices": [{"message": message}], "usage": step.get("metrics")}
    fields |= {key: step.get(key) for key in ("reasoning_effort", "llm_call_count", "extra")}
    return {key: value for key, value in fields.items() if value is not None}


def _exported_scores(extra: Json, run: SourceRun) -> list[Score]:
    """The evaluations that our own ATIF export writes under `extra`."""
    scores = []
    for evaluation in mappings(extra.get("evaluations")):
        if not run.accepts_score(evaluation.get("name"), evaluation.get("score")):
            continue
        turn = evaluation.get("turn")
        if turn is None or (type(turn) is int and 0 <= turn < len(run.turns)):
            evaluator = name_of(evaluation.get("evaluator")) or "imported"
            rationale = jsontext.printable(str(evaluation.get("rationale") or ""))[:100_000]
            scores.append(Score(name_of(evaluation["name"]), float(evaluation["score"]), evaluator, rationale, turn))
    return scores
