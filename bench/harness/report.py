"""The results: Markdown tables for people, and JSON with every run for programs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .charts import Chart, Drawing
from .usage import MIB


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    note: str
    is_detail: bool = False
    """Printed after the others."""


@dataclass
class Report:
    conditions: dict[str, str]
    results: dict[str, dict[str, object]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    charts: dict[str, Drawing] = field(default_factory=dict)
    _rows: dict[Table, list[tuple[str, ...]]] = field(default_factory=dict)

    def row(self, table: Table, *cells: str) -> None:
        assert len(cells) == len(table.columns)
        self._rows.setdefault(table, []).append(cells)

    def record(self, workload: str, **figures: object) -> None:
        self.results.setdefault(workload, {}).update(figures)

    def plot(self, chart: Chart, panel: str, series: str, place: str | int, value: float) -> None:
        drawing = self.charts.setdefault(chart.name, Drawing(chart, self.conditions["Machine"]))
        drawing.panels.setdefault(panel, {}).setdefault(series, {})[str(place)] = value

    def markdown(self) -> str:
        blocks = ["\n".join(f"- {name}: {value}" for name, value in self.conditions.items())]
        for table, rows in sorted(self._rows.items(), key=lambda item: item[0].is_detail):
            lines = [_line(table.columns), "|---" * len(table.columns) + "|", *map(_line, rows)]
            blocks += [f"### {table.title}", "\n".join(lines), table.note]
        if self.failures:
            blocks.append(f"**Failed, with no valid result: {', '.join(self.failures)}.**")
        return "\n\n".join(blocks)

    def save(self, path: Path) -> None:
        whole = {
            "conditions": self.conditions,
            "results": self.results,
            "failures": self.failures,
            "charts": self.charts,
        }
        path.write_text(json.dumps(whole, indent=1, default=asdict) + "\n")
        path.with_suffix(".md").write_text(self.markdown() + "\n")


def _line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".removesuffix(".")


def mebibytes(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


def milliseconds(value: float) -> str:
    return f"{number(value)} ms"


def verdict(is_met: bool) -> str:
    return "yes" if is_met else "**no**"
