"""Ten minutes of inserts and updates with the default settings: memory must stay bounded."""

import statistics
import time

from .. import tools, usage
from ..bench import Bench, Workload
from ..compare import LIMITS_COLUMNS, costs_rows, limit_row
from ..datasets import STANDARD, check_standard
from ..load import Second, measure, pgbench
from ..process import say
from ..report import Table, mebibytes, number
from .promises import CLIENTS, MEMORY_LIMIT

SECONDS = 600
INTERVALS = 20

SUMMARY = Table(
    "Sustained writes",
    LIMITS_COLUMNS,
    f"{CLIENTS} clients choose between insert and update at random. Dolerite has its default settings.",
)
TIMELINE = Table(
    "Sustained writes, over time",
    ("Up to", "Writes per second", "Slowest second", "Peak `RssAnon`"),
    "`RssAnon` is read every 50 ms.",
)


class _Timeline:
    """Gathers the client's reports into intervals, and adds a row for each."""

    def __init__(self, bench: Bench, interval_seconds: int, readings: list[int]) -> None:
        self.intervals: list[dict[str, float]] = []
        self._bench = bench
        self._interval_seconds = interval_seconds
        self._readings = readings
        self._first_reading = 0
        self._began = self._last_report = time.time()
        self._rates: list[float] = []
        self._lengths: list[float] = []

    def add(self, second: Second) -> None:
        self._rates.append(second.per_second)
        self._lengths.append(second.ended_at - self._last_report)
        self._last_report = second.ended_at
        if round(sum(self._lengths)) >= self._interval_seconds:
            self._close_interval(round(second.ended_at - self._began))

    def _close_interval(self, end: int) -> None:
        readings = self._readings[self._first_reading :]
        self._first_reading += len(readings) - 1
        rate, slowest, peak = statistics.fmean(self._rates, self._lengths), min(self._rates), max(readings)
        self._rates, self._lengths = [], []
        self.intervals.append({"end": end, "per_second": rate, "slowest": slowest, "anonymous_bytes": peak})
        self._bench.report.row(TIMELINE, f"{end} s", number(rate), number(slowest), mebibytes(peak))
        say(f"soak, to {end} s: {number(rate)}/s, slowest second {number(slowest)}, {mebibytes(peak)}")


def _soak(bench: Bench) -> None:
    server = bench.dolerite
    plan = bench.plan(SECONDS, log_share=0.01, quick_seconds=10)
    with server.running(STANDARD), usage.sampling(server.anonymous_bytes) as readings:
        timeline = _Timeline(bench, max(1, plan.seconds // INTERVALS), readings)
        bench.report.record("soak", intervals=timeline.intervals)
        client = pgbench(server, tools.WORKLOADS / "insert.sql", CLIENTS, f"-f{tools.WORKLOADS}/update.sql")
        run = measure(server, client, plan, on_second=timeline.add)
        inserts = int(server.sql("SELECT count(*) FROM users"))
        check_standard(server, inserts, updates=run.transactions - inserts)
    label = f"Peak `RssAnon` through {plan.seconds} s and {run.transactions:,} writes"
    limit_row(bench, SUMMARY, label, max(readings), MEMORY_LIMIT, mebibytes)
    costs_rows(bench, "soak", {"Dolerite": [run]})
    bench.report.record("soak", runs={"Dolerite": [run]})


WORKLOADS: dict[str, Workload] = {"soak": _soak}
