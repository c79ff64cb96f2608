"""What the project's pictures are drawn with."""

import math
from collections.abc import Iterator

# The picture brings its own ground, so it is legible even where the page and the reader's
# preference disagree.
_STYLE = """
text{font:13px system-ui,"Segoe UI",Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-size:16px;font-weight:600}.quiet{fill:#59636e;font-size:12px}
.ground{fill:#fff;stroke:#d1d9e0}.panel{fill:#f1f3f5}.grid{stroke:#d1d9e0}
.budget{stroke:#1f2328;stroke-width:1.5;stroke-dasharray:6 4}
@media (prefers-color-scheme:dark){
text{fill:#e6edf3}.quiet{fill:#9198a1}.ground{fill:#0d1117;stroke:#3d444d}
.panel{fill:#1c222b}.grid{stroke:#3d444d}.budget{stroke:#e6edf3}}
"""


def opening(width: int, height: int, title: str) -> Iterator[str]:
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">'
    )
    yield f"<title>{title}</title><style>{_STYLE}</style>"
    yield f'<rect class="ground" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6"/>'


def ticks(full_scale: float, most_count: int) -> list[float]:
    """Round numbers from zero up."""
    power = 10.0 ** math.floor(math.log10(full_scale / most_count))
    spacing = next(n * power for n in (1, 2, 5, 10, 20) if n * power * most_count >= full_scale)
    return [i * spacing for i in range(int(full_scale / spacing) + 1)]


def rect(x: float, y: float, width: float, height: float, attributes: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" {attributes}/>'


def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path class="{style}" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'


def text(x: float, middle_y: float, words: str, *, anchor: str = "start", style: str = "") -> str:
    place = f'x="{x:.1f}" y="{middle_y + 4.5:.1f}" text-anchor="{anchor}"'
    return f'<text {place} class="{style}">{words}</text>'
