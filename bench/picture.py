"""Step time against peak memory, as SVG: a panel for each model, a mark for each set-up."""

from collections.abc import Iterator
from typing import NamedTuple

from ebbtide._trace import svg
from results import Results, Spread, peak_mib, step_seconds
from runs import Outcome
from setups import CHECKPOINTING, PLAIN, ZERO3_FASTEST, ZERO3_SMALLEST

PANEL_WIDTH, HEIGHT = 450, 420
LEFT, RIGHT, TOP, BOTTOM = 56, 426, 92, 360  # of the plot, within a panel
LETTER_WIDTH, LINE_HEIGHT = 7.3, 14

OUR_COLOUR, PYTORCH_COLOUR, DEEPSPEED_COLOUR = "#2f7fc1", "#8a919b", "#e0832f"
PEERS = {
    PLAIN.name: ("PyTorch", PYTORCH_COLOUR),
    CHECKPOINTING.name: ("PyTorch, checkpointing", PYTORCH_COLOUR),
    ZERO3_FASTEST.name: ("ZeRO-3, fastest", DEEPSPEED_COLOUR),
    ZERO3_SMALLEST.name: ("ZeRO-3, least memory", DEEPSPEED_COLOUR),
}


class Mark(NamedTuple):
    x: float
    y: Spread
    label: str
    colour: str


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlap(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        return max(width, 0) * max(min(self.bottom, other.bottom) - max(self.top, other.top), 0)


class Scale(NamedTuple):
    full_gib: float
    full_seconds: float

    def x(self, gib: float) -> float:
        return LEFT + (RIGHT - LEFT) * gib / self.full_gib

    def y(self, seconds: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * seconds / self.full_seconds


def draw(results: Results) -> str:
    title = "Step time against peak memory"
    lines = [
        *svg.opening(PANEL_WIDTH * len(results.training), HEIGHT, title),
        svg.text(LEFT, 24, title, style="title"),
        svg.text(
            LEFT, 44, "Lower and further left is better. Bars span the rounds.", style="quiet"
        ),
    ]
    for index, (model, setups) in enumerate(results.training.items()):
        lines += [
            f'<g transform="translate({index * PANEL_WIDTH})">',
            *panel(model, setups),
            "</g>",
        ]
    return "\n".join([*lines, "</svg>\n"])


def panel(model: str, setups: dict[str, list[Outcome]]) -> Iterator[str]:
    costs = {
        name: (peak_mib(runs).median / 1024, Spread.of(step_seconds(runs)))
        for name, runs in setups.items()
        if not runs[0].slow_disk_rate
    }
    if not costs:
        return
    scale = Scale(
        1.1 * max(0.01, *(gib for gib, _ in costs.values())),
        1.12 * max(seconds.most for _, seconds in costs.values()),
    )
    marks = sorted(
        Mark(scale.x(gib), Spread(*map(scale.y, seconds)), *PEERS.get(name, ("", OUR_COLOUR)))
        for name, (gib, seconds) in costs.items()
    )
    yield svg.text(LEFT, TOP - 16, model)
    yield from axes(scale)
    if ours := [mark for mark in marks if mark.colour == OUR_COLOUR]:
        points = " ".join(f"{mark.x:.1f},{mark.y.median:.1f}" for mark in ours)
        yield f'<polyline points="{points}" fill="none" stroke="{OUR_COLOUR}" stroke-width="2.5"/>'
        middle = ours[len(ours) // 2]
        marks[marks.index(middle)] = middle._replace(label="Ebbtide")
    for mark in marks:
        bar = f"M{mark.x:.1f} {mark.y.least:.1f}V{mark.y.most:.1f}"
        yield f'<path d="{bar}" stroke="{mark.colour}" stroke-width="2"/>'
        yield f'<circle cx="{mark.x:.1f}" cy="{mark.y.median:.1f}" r="5" fill="{mark.colour}"/>'
    yield from labels(marks)


def axes(scale: Scale) -> Iterator[str]:
    for seconds in svg.ticks(scale.full_seconds, 8):
        y = scale.y(seconds)
        yield svg.line(LEFT - 4, y, RIGHT, y, "grid")
        yield svg.text(LEFT - 8, y, f"{seconds:g} s", anchor="end", style="quiet")
    for gib in svg.ticks(scale.full_gib, 8):
        yield svg.line(scale.x(gib), BOTTOM, scale.x(gib), BOTTOM + 5, "grid")
        yield svg.text(scale.x(gib), BOTTOM + 16, f"{gib:g}", anchor="middle", style="quiet")
    caption = "peak memory above the imports, GiB"
    yield svg.text((LEFT + RIGHT) / 2, BOTTOM + 38, caption, anchor="middle", style="quiet")


def labels(marks: list[Mark]) -> Iterator[str]:
    """Each goes to the side of its mark where it covers least."""
    taken = [Box(mark.x - 6, mark.y.most - 6, mark.x + 6, mark.y.least + 6) for mark in marks]
    taken += [Box(-PANEL_WIDTH, 0, LEFT, HEIGHT), Box(PANEL_WIDTH - 8, 0, 2 * PANEL_WIDTH, HEIGHT)]
    for mark in (mark for mark in marks if mark.label):
        width = LETTER_WIDTH * len(mark.label)
        below, above = mark.y.least + 16, mark.y.most - 16
        centres = [(mark.x + side * (width / 2 + 10), mark.y.median) for side in (1, -1)]
        centres = [] if mark.colour == OUR_COLOUR else centres  # its line runs there
        centres += [(mark.x + s * width / 3, y) for s in (0, -1, 1) for y in (below, above)]
        boxes = (
            Box(x - width / 2, y - LINE_HEIGHT / 2, x + width / 2, y + LINE_HEIGHT / 2)
            for x, y in centres
        )
        box = min(boxes, key=lambda box: sum(map(box.overlap, taken)))
        taken.append(box)
        yield svg.text(box.left + width / 2, box.top + LINE_HEIGHT / 2, mark.label, anchor="middle")
