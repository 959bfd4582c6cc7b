"""Lays out the task graph from left to right. Many tasks of one kind collapse into one box."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from longhaul.report.lineage import Entry

BOX_WIDTH, BOX_HEIGHT, COLUMN_GAP, ROW_GAP, LANE_HEIGHT, MARGIN = 132, 54, 32, 12, 4, 4
# More tasks than this, of one stage and with the same inputs, share a box.
MAX_SIBLINGS = 5


@dataclass(eq=False)
class Box:
    entries: list[Entry]  # empty for a lane: a dummy node that carries an edge across a column
    column: int
    inputs: list["Box"] = field(default_factory=list)
    y: float = 0  # of its centre

    @property
    def x(self) -> int:
        return MARGIN + self.column * (BOX_WIDTH + COLUMN_GAP)

    @property
    def height(self) -> int:
        return BOX_HEIGHT if self.entries else LANE_HEIGHT


@dataclass(frozen=True)
class Graph:
    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: float
    height: float


def lay_out(entries: Sequence[Entry]) -> Graph:
    """Lays out the graph's transitive reduction: edges that a longer path implies are omitted."""
    boxes, top = _gathered(entries), float(MARGIN)
    placed = []
    for part in _connected(boxes):
        part = _with_lanes(part)
        top = _place(part, top) + 2 * ROW_GAP
        placed += part
    shown = [box for box in placed if box.entries]
    edges = [_path(earlier, box) for box in shown for earlier in box.inputs]
    width = max((box.x + BOX_WIDTH + MARGIN for box in shown), default=0)
    return Graph(shown, edges, width, top - 2 * ROW_GAP + MARGIN)


def _gathered(entries: Sequence[Entry]) -> list[Box]:
    box_of: dict[Entry, Box] = {}
    above: dict[Box, set[Box]] = {}
    for depth in sorted({entry.depth for entry in entries}):
        kinds: dict[tuple[str, frozenset[Box]], list[Entry]] = defaultdict(list)
        for entry in (each for each in entries if each.depth == depth):
            kinds[entry.kind, frozenset(map(box_of.__getitem__, entry.inputs.values()))] += [entry]
        for (_, inputs), siblings in kinds.items():
            implied = set[Box]().union(*(above[each] for each in inputs))
            needed = dict.fromkeys(box_of[each] for each in siblings[0].inputs.values())
            direct = [box for box in needed if box not in implied]
            for together in [siblings] if len(siblings) > MAX_SIBLINGS else zip(siblings):
                box = Box(list(together), depth, list(direct))
                above[box] = implied | inputs
                box_of |= dict.fromkeys(together, box)
    return list(dict.fromkeys(box_of[entry] for entry in entries))


def _connected(boxes: list[Box]) -> list[list[Box]]:
    """Returns the connected components, each in the order given."""
    part_of = {box: number for number, box in enumerate(boxes)}
    for box in boxes:
        if len(joined := {part_of[each] for each in (box, *box.inputs)}) > 1:
            part_of = {each: min(joined) if n in joined else n for each, n in part_of.items()}
    return [[b for b in boxes if part_of[b] == n] for n in sorted(set(part_of.values()))]


def _with_lanes(boxes: list[Box]) -> list[Box]:
    """Adds a lane for each column that an edge crosses. Edges from one box share their lanes."""
    lanes: dict[tuple[Box, int], Box] = {}
    for box in boxes:
        for number, origin in enumerate(box.inputs):
            for column in range(origin.column + 1, box.column):
                lane = lanes.setdefault((origin, column), Box([], column, [box.inputs[number]]))
                box.inputs[number] = lane
    return [*boxes, *lanes.values()]


def _place(boxes: list[Box], top: float) -> float:
    """Places each box as near the mean of its inputs as the others allow.

    Returns the lower edge.
    """
    for column in range(max(box.column for box in boxes) + 1):
        preferred_y = {box: _level(box.inputs) for box in boxes if box.column == column}
        stack, free = sorted(preferred_y, key=preferred_y.__getitem__), -float("inf")
        for box in stack:
            box.y = max(preferred_y[box], free + box.height / 2)
            free = box.y + box.height / 2 + ROW_GAP
    shift = top - min(box.y - box.height / 2 for box in boxes)
    for box in boxes:
        box.y += shift
    return max(box.y + box.height / 2 for box in boxes)


def _level(inputs: list[Box]) -> float:
    """Returns the inputs' mean y. Lanes are free to bend, so they count only if there is no box."""
    return fmean([box.y for box in inputs if box.entries] or [box.y for box in inputs] or [0])


def _path(earlier: Box, box: Box) -> str:
    """Returns an edge's SVG path, drawn backwards from the box's left side through any lanes."""
    path, y = f"M{box.x} {box.y:.0f}", box.y
    while True:
        x = earlier.x + BOX_WIDTH
        middle = x + COLUMN_GAP // 2
        path += f"C{middle} {y:.0f} {middle} {earlier.y:.0f} {x} {earlier.y:.0f}"
        if earlier.entries:
            return path
        path, y, earlier = f"{path}H{earlier.x}", earlier.y, earlier.inputs[0]
