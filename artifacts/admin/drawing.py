"""Laying out a lineage graph: a column for each step that data took, from left to right."""

import re
from collections import defaultdict
from typing import NamedTuple

from artifacts.lineage import Absent, Graph, Node, TurnNode
from artifacts.models import AuditRecord, Version
from sciencediscovery.web.pages import links

WIDTH, HEIGHT = 190, 62
_COLUMN, _ROW, _MARGIN = WIDTH + 48, HEIGHT + 26, 8


class Box(NamedTuple):
    x: int
    y: int
    style: str
    caption: str
    label: str
    url: str = ""
    turn: str = ""
    turn_url: str = ""


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    paths: list[str]


def draw(graph: Graph, project: str, focus: str) -> Drawing:
    columns = _columns(graph)
    sources = defaultdict(list)
    for source, target in graph.edges:
        sources[target].append(source)
    stacks = defaultdict(list)
    for key, column in columns.items():
        stacks[column].append(key)
    tallest = max(map(len, stacks.values()))
    at: dict[str, tuple[int, int]] = {}
    for column, keys in sorted(stacks.items()):
        # Near the mean height of its sources, so that few edges cross.
        keys.sort(key=lambda key: sum(at.get(s, (0, 0))[1] for s in sources[key]) / max(len(sources[key]), 1))
        for row, key in enumerate(keys):
            at[key] = _MARGIN + column * _COLUMN, _MARGIN + row * _ROW
    paths = [_path(at[source], at[target]) for source, target in graph.edges if not _is_implied(graph, source, target)]
    boxes = [_box(*at[key], node, project, is_focus=key == focus) for key, node in graph.nodes.items()]
    return Drawing(max(stacks) * _COLUMN + WIDTH + 2 * _MARGIN, tallest * _ROW + _MARGIN, boxes, paths)


def _is_implied(graph: Graph, source: str, target: str) -> bool:
    """A version shares its execution's turn and inputs. Drawing those edges twice would only clutter."""
    return isinstance(node := graph.nodes[target], Version) and (source, node.execution) in graph.edges


def _columns(graph: Graph) -> dict[str, int]:
    """A node's column is its longest distance from a source. The loop is bounded, since imports could form a cycle."""
    columns = dict.fromkeys(graph.nodes, 0)
    for _round in graph.nodes:
        late = [(source, target) for source, target in graph.edges if columns[target] <= columns[source]]
        if not late:
            break
        for source, target in late:
            columns[target] = max(columns[target], columns[source] + 1)
    for key in graph.nodes.keys() - {target for _source, target in graph.edges}:
        columns[key] = min((columns[target] - 1 for source, target in graph.edges if source == key), default=0)
    return columns


def _path(source: tuple[int, int], target: tuple[int, int]) -> str:
    """An edge that skips columns runs in the gap below its source's row, and so passes through no box."""
    x1, y1, x2, y2 = source[0] + WIDTH, source[1] + HEIGHT // 2, target[0], target[1] + HEIGHT // 2
    if x2 - x1 < _COLUMN:
        return f"M{x1} {y1}C{x1 + 24} {y1} {x2 - 24} {y2} {x2} {y2}"
    gap = y1 + _ROW // 2
    return (
        f"M{x1} {y1}C{x1 + 24} {y1} {x1 + 16} {gap} {x1 + 48} {gap}H{x2 - 48}C{x2 - 16} {gap} {x2 - 32} {y2} {x2} {y2}"
    )


def _box(x: int, y: int, node: Node, project: str, *, is_focus: bool) -> Box:
    if isinstance(node, Absent):
        return Box(x, y, "absent", node.kind, "not in this project")
    if isinstance(node, TurnNode):
        caption = "run" if node.turn is None else f"turn {node.turn} of run"
        if not node.is_held:
            return Box(x, y, "absent", caption, node.run)
        return Box(x, y, "turn", caption, node.run, turn_url(project, node.run, node.turn))
    made = ("", "")
    if node.run:
        made = "run" if node.turn is None else f"turn {node.turn}", turn_url(project, node.run.name, node.turn)
    if isinstance(node, AuditRecord):
        command = re.sub(r"^/\S*/", "", node.summary)  # The program's folder would fill the box.
        return Box(x, y, "execution", "execution", command, links.to("audit-record", project, node.uid), *made)
    caption, url = f"{node.artifact.kind} · v{node.number}", links.to("artifact", project, node.uid)
    return Box(x, y, "focus" if is_focus else "version", caption, node.artifact.name, url, *made)


def turn_url(project: object, run: str, turn: int | None) -> str:
    return links.run(project, run) if turn is None else links.turn(project, run, turn)
