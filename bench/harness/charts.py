"""SVG charts, drawn from the `charts` of JSON results. Every axis starts at zero."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from .process import BenchError

Panel = dict[str, dict[str, float]]
"""For each series, its value at each place."""

WIDTH = 840
MARGIN = 24
GUTTER = 32
HEADER = 100
PANEL_TITLE = 24
BAR = 16
PLOT_HEIGHT = 170
LETTER_WIDTH = 7
MOST_LABELS = 10
"""A line with more points than this has no dots, and only some of its places are named."""

INK, FAINT, GRID = "#1f2328", "#59636e", "#e1e4e8"
COLORS = ("#0b62c4", "#e08a1e", "#8c959f")
"""They differ in lightness too, for those who do not tell hues apart."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    subtitle: str
    x_axis: str = ""
    """What the places count, for lines. Without it the chart has bars."""
    is_to_scale: bool = True
    """Otherwise a line's places are evenly spaced, whatever their numbers."""


@dataclass
class Drawing:
    chart: Chart
    machine: str
    panels: dict[str, Panel] = field(default_factory=dict)


@dataclass(frozen=True)
class _Box:
    left: float
    top: float
    width: float


def draw(results: Sequence[Path], folder: Path) -> list[Path]:
    """The results may be parts of one chart. Where two have the same point, the later one counts."""
    drawings: dict[str, Drawing] = {}
    for path in results:
        for part in _read(path):
            whole = drawings.setdefault(part.chart.name, Drawing(part.chart, part.machine))
            if whole.machine != part.machine:
                raise BenchError(f"{path} is from another machine than the rest of {part.chart.name}")
            for title, panel in part.panels.items():
                for series, values in panel.items():
                    whole.panels.setdefault(title, {}).setdefault(series, {}).update(values)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.svg" for name in drawings]
    for path, drawing in zip(paths, drawings.values(), strict=True):
        path.write_text(_svg(drawing), encoding="utf-8")
    return paths


def _read(path: Path) -> list[Drawing]:
    try:
        saved = json.loads(path.read_bytes())["charts"].values()
        return [Drawing(Chart(**one["chart"]), one["machine"], one["panels"]) for one in saved]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"{path} is not a result of bench/run with charts: {error!r}") from error


def _svg(drawing: Drawing) -> str:
    chart, panels = drawing.chart, list(drawing.panels.items())
    colors = dict(zip(dict.fromkeys(name for _, panel in panels for name in panel), COLORS, strict=False))
    parts = [
        _text(MARGIN, 34, chart.title, size=18, weight=600),
        _text(MARGIN, 54, chart.subtitle, color=FAINT),
        *_legend(colors),
    ]
    columns, top = min(len(panels), 2), float(HEADER)
    width = (WIDTH - 2 * MARGIN - (columns - 1) * GUTTER) / columns
    for first in range(0, len(panels), columns):
        bottoms = []
        for column, (title, panel) in enumerate(panels[first : first + columns]):
            box = _Box(MARGIN + column * (width + GUTTER), top + PANEL_TITLE * bool(title), width)
            shapes, height = _lines(panel, box, colors, chart) if chart.x_axis else _bars(panel, box, colors)
            parts += [_text(box.left, top + 14, title, size=13, weight=600), *shapes]
            bottoms.append(box.top + height)
        top = max(bottoms) + 16
    parts.append(_text(MARGIN, top + 10, drawing.machine, size=11, color=FAINT))
    height = round(top + 28)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" role="img">',
            f"<title>{escape(chart.title)}. {escape(chart.subtitle)}</title>",
            # Its own background keeps it readable on a dark page.
            f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _legend(colors: dict[str, str]) -> Iterator[str]:
    left = MARGIN
    for name, color in colors.items():
        yield _rectangle(left, 70, 12, 12, color)
        yield _text(left + 18, 80, name)
        left += 40 + LETTER_WIDTH * len(name)


def _places(panel: Panel) -> list[str]:
    return list(dict.fromkeys(place for values in panel.values() for place in values))


def _highest(panel: Panel) -> float:
    return max(value for values in panel.values() for value in values.values()) or 1


def _bars(panel: Panel, box: _Box, colors: dict[str, str]) -> tuple[list[str], float]:
    places = sorted(_places(panel))
    left = box.left + max(LETTER_WIDTH * len(place) + 12 * bool(place) for place in places)
    scale = (box.left + box.width - left - 64) / _highest(panel)
    shapes, top = [], box.top
    for place in places:
        bars = {name: values[place] for name, values in panel.items() if place in values}
        shapes.append(_text(box.left, top + len(bars) * BAR / 2 + 3, place))
        for name, value in bars.items():
            shapes.append(_rectangle(left, top, value * scale, BAR - 2, colors[name]))
            label = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            shapes.append(_text(left + value * scale + 6, top + 11, label))
            top += BAR
        top += 8
    return shapes, top - box.top


def _lines(panel: Panel, box: _Box, colors: dict[str, str], chart: Chart) -> tuple[list[str], float]:
    places, ticks = sorted(_places(panel), key=int), _ticks(_highest(panel))
    left, right, bottom = box.left + 44, box.left + box.width, box.top + PLOT_HEIGHT + 8
    numbers = [int(place) for place in places] if chart.is_to_scale else range(len(places))
    scale = (right - left - 32) / max(numbers[-1] - numbers[0], 1)
    xs = {place: left + 16 + (at - numbers[0]) * scale for place, at in zip(places, numbers, strict=True)}

    def y(value: float) -> float:
        return bottom - value / ticks[-1] * PLOT_HEIGHT

    shapes = [_text((left + right) / 2, bottom + 34, chart.x_axis, color=FAINT, anchor="middle")]
    for tick in ticks:
        shapes.append(_rectangle(left, y(tick) - 0.5, right - left, 1, GRID if tick else FAINT))
        shapes.append(_text(left - 6, y(tick) + 4, _short(tick), color=FAINT, anchor="end"))
    step = 1 if len(places) <= MOST_LABELS else 5 * math.ceil(len(places) / MOST_LABELS / 5)
    free_from = left
    for place in places[step - 1 :: step]:
        if xs[place] >= free_from:
            shapes.append(_text(xs[place], bottom + 17, f"{int(place):,}", color=FAINT, anchor="middle"))
            free_from = xs[place] + 3 * LETTER_WIDTH
    for name, values in reversed(panel.items()):
        points = [(xs[place], y(values[place])) for place in places if place in values]
        path = " ".join(f"{across:.1f},{down:.1f}" for across, down in points)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colors[name]}" stroke-width="2"/>')
        for across, down in points if step == 1 else ():
            shapes.append(f'<circle cx="{across:.1f}" cy="{down:.1f}" r="3.5" fill="{colors[name]}"/>')
    return shapes, bottom + 38 - box.top


def _ticks(highest: float) -> list[float]:
    """At most six round numbers, from zero to `highest` or above."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _short(value: float) -> str:
    unit, suffix = next(pair for pair in ((1e6, "M"), (1e3, "k"), (1, "")) if value >= pair[0] or not pair[1])
    return f"{value / unit:g}{suffix}"


def _rectangle(left: float, top: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:g}" fill="{color}"/>'


def _text(
    x: float, y: float, text: str, size: int = 12, color: str = INK, weight: int = 400, anchor: str = "start"
) -> str:
    style = f'font-size="{size}" font-weight="{weight}" fill="{color}" text-anchor="{anchor}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
