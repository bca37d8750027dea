"""Reading, forking and resuming runs."""

import json
import textwrap
from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import json_option, main, print_json, print_table, report, say, with_project, working

if TYPE_CHECKING:
    from sciencediscovery.protocol.objects import Resolved
    from sciencediscovery.protocol.runs import TurnDetail
    from sciencediscovery.sdk.project import Project
    from sciencediscovery.sdk.run import Run

_SHOWN_CHARACTERS = 2_000


def resolve_run(project: "Project", target: str) -> tuple[str, "Resolved"]:
    """The whole id of the run that `target` means."""
    from cas.errors import NotFound
    from sciencediscovery.protocol.objects import ResolveTarget

    found = project.backend.call(ResolveTarget(target))
    if found.run is None:
        raise NotFound("RUN_NOT_FOUND", f"{target!r} names an object, not a run.")
    return found.run, found


@main.command()
@click.option("--agent")
@click.option("--session")
@click.option("--status", type=click.Choice(["running", "completed", "failed"], case_sensitive=False))
@json_option
@with_project
def runs(project: "Project", as_json: bool, **wanted: Any) -> None:
    """List runs, newest first."""
    found = project.runs(**wanted)
    if as_json:
        print_json(found)
        return
    print_table(
        ("ID", "AGENT", "STATUS", "TURNS", "TOKENS", "STARTED (UTC)", "MODEL"),
        (
            (
                run.id,
                run.agent,
                run.status,
                run.turns,
                run.input_tokens + run.output_tokens,
                f"{run.started_at:%F %R}",
                run.model,
            )
            for run in found
        ),
    )


@main.command()
@click.argument("run")
@json_option
@with_project
def log(project: "Project", run: str, as_json: bool) -> None:
    """List a run's turns."""
    turns = project.log(resolve_run(project, run)[0])
    if as_json:
        print_json(turns)
        return
    print_table(
        ("TURN", "STEP", "FILES", "TOOLS", "SAID"),
        (
            (
                turn.turn,
                turn.step.hex[:12],
                f"+{turn.files_added} ~{turn.files_changed} -{turn.files_removed}",
                ",".join(turn.tools)[:40] + (f" ({turn.tool_errors} failed)" if turn.tool_errors else ""),
                turn.said[:100],
            )
            for turn in turns
        ),
    )


@main.command()
@click.argument("target")
@json_option
@with_project
def show(project: "Project", target: str, as_json: bool) -> None:
    """Show a turn, a record or what an object is. With --json, a turn comes whole."""
    from sciencediscovery.protocol.objects import GetRecord, ResolveTarget
    from sciencediscovery.protocol.runs import GetTurn

    found = project.backend.call(ResolveTarget(target))
    if found.run and found.turn is not None:
        turn = project.backend.call(GetTurn(found.run, found.turn))
        report(turn, "" if as_json else _turn_text(found.run, turn), as_json=as_json)
    elif found.ref.is_record:
        print_json(project.backend.call(GetRecord(found.ref.digest)))
    else:
        report(
            {"ref": found.ref},
            f"{found.ref.digest}: {found.ref.size:,} bytes in the {found.ref.pool} pool.",
            as_json=as_json,
        )


def _turn_text(run: str, turn: "TurnDetail") -> str:
    from versioning.conversations import dialects

    said = "\n".join(filter(None, map(dialects.text_of, dialects.reply_messages(turn.model_result))))
    lines = [
        f"Turn       {run}@{turn.turn}",
        f"Step       {turn.step.digest}",
        f"Workspace  {turn.workspace.digest} (+{turn.files_added} ~{turn.files_changed} -{turn.files_removed})",
        f"Input      {len(dialects.history_of(turn.model_input))} messages, {turn.input_tokens:,} tokens",
        *(f"Note       {note.detail}" for note in turn.fidelity[3:]),
        f"\nReply\n{_indented(said or turn.model_result)}",
    ]
    for result in turn.tool_results:
        lines += [
            f"\nCall {result.call.get('name')}",
            _indented(result.call.get("args")),
            "Error" if result.is_error else "Result",
            _indented(result.content),
        ]
    return "\n".join([*lines, f"\nState\n{_indented(turn.state)}"])


def _indented(value: Any) -> str:
    import msgspec

    text = value if isinstance(value, str) else json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
    rest = (
        f"\n… and {len(text) - _SHOWN_CHARACTERS:,} more characters: see --json"
        if len(text) > _SHOWN_CHARACTERS
        else ""
    )
    return textwrap.indent(text[:_SHOWN_CHARACTERS].replace("\r\n", "\n").rstrip() + rest, "    ")


@main.command()
@click.argument("target", metavar="RUN@TURN")
@click.argument("directory", metavar="DIR")
@click.option("--behavior", metavar="JSON", help="Other behaviour for the fork.")
@json_option
@with_project
def fork(project: "Project", target: str, directory: str, behavior: str | None, as_json: bool) -> None:
    """Start a run from the end of a turn, with its files in DIR. A runner takes it up with `resume`."""
    from versioning.records import jsontext

    run, found = resolve_run(project, target)
    other = None if behavior is None else jsontext.parse(behavior, "--behavior")
    with working(f"Forking {target}"):
        branch = project.fork(run, -1 if found.turn is None else found.turn, workspace=directory, behavior=other)
    _report_restored(branch, branch.id, as_json=as_json)


@main.command()
@click.argument("run")
@click.argument("directory", metavar="DIR")
@json_option
@with_project
def resume(project: "Project", run: str, directory: str, as_json: bool) -> None:
    """Reopen a run at its last turn, with its files in DIR. Its earlier runner is refused from now on."""
    name, _found = resolve_run(project, run)
    if not name.startswith(run):
        raise click.BadParameter("a run resumes at its last turn. To go on from another, use fork.", param_hint="RUN")
    with working(f"Resuming {name}"):
        again = project.resume(name, workspace=directory)
    text = f"Run {name} goes on at turn {again.turns}, with epoch {again.recorder.epoch}."
    _report_restored(again, text, as_json=as_json)


def _report_restored(run: "Run", text: str, *, as_json: bool) -> None:
    facts = {"run": run.id, "turn": run.turns, "epoch": run.recorder.epoch, "not_restored": run.not_restored}
    report(facts, text, as_json=as_json)
    if not as_json:
        for note in run.not_restored:
            say(f"Not restored: {note.detail}", err=True)
