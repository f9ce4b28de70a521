"""Runs contenders in turn, so that a drifting machine treats them alike, and reports their medians."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from .bench import Bench
from .load import Plan, Run
from .process import say
from .report import Table, mebibytes, number, verdict

Outcome = TypeVar("Outcome")

COSTS = Table(
    "Latency, CPU and memory",
    (
        "Workload",
        "Side",
        "Slowest to fastest run, per second",
        "p99, ms",
        "CPU per operation, µs",
        "Peak memory",
        "Peak `RssAnon`",
        "Checkpoints",
        "Server busy",
        "Client busy",
    ),
    """\
Medians of the runs; memory is the most in any run. Latency is a whole transaction's, from a random sample.
CPU is user and system time of all the server's processes. Peak memory is Dolerite's highest resident set
(`VmHWM`), which includes the mapped file, and the proportional set size (`Pss`) summed over PostgreSQL's
processes at the end of a run. `RssAnon` is the part that is no file's mapping, read every 50 ms. Checkpoints
are the fewest that Dolerite finished in a run. A client that is 100% busy limits the rate.""",
    is_detail=True,
)


LIMITS_COLUMNS = ("Measure", "Result", "Target", "Met")
SECONDS_WITH_A_CHECKPOINT = 70
"""However little is written, Dolerite starts a checkpoint after a minute."""


def early_checkpoints(plan: Plan, log_size: str) -> tuple[str, ...]:
    """Dolerite's flags for a write run that could otherwise end before its first checkpoint."""
    return ("--checkpoint-log-size", log_size) if plan.seconds < SECONDS_WITH_A_CHECKPOINT else ()


def early_checkpoints_note(log_sizes: str) -> str:
    return (
        f"In a write run shorter than {SECONDS_WITH_A_CHECKPOINT} s, Dolerite's `--checkpoint-log-size` is "
        f"lowered to {log_sizes},\nso that the run pays for checkpoints, and for more than by default."
    )


def checkpoint_caveat(runs: Sequence[Run]) -> str:
    return "" if all(run.checkpoints for run in runs) else " (a run had no checkpoint)"


def alternate(
    bench: Bench,
    workload: str,
    contenders: Mapping[str, Callable[[], Outcome]],
    describe: Callable[[Outcome], str],
) -> dict[str, list[Outcome]]:
    outcomes: dict[str, list[Outcome]] = {name: [] for name in contenders}
    bench.report.record(workload, runs=outcomes)
    for turn in range(bench.runs):
        for name, contender in contenders.items():
            outcomes[name].append(contender())
            say(f"{workload} {turn + 1}/{bench.runs}, {name}: {describe(outcomes[name][-1])}")
    return outcomes


def describe_run(run: Run) -> str:
    busy = f"server {run.server_busy:.0%} busy, client {run.client_busy:.0%}"
    cpu = f"{number(run.cpu_us_per_operation)} µs of CPU each"
    return f"{number(run.per_second)}/s, p99 {number(run.p99_ms)} ms, {cpu}, {busy}"


def median_rate(runs: Sequence[Run]) -> float:
    return statistics.median(run.per_second for run in runs)


def ratio_row(
    bench: Bench, table: Table, label: str, ours: float, theirs: float, target: float | None, caveat: str = ""
) -> None:
    """A row of: label, two rates, their ratio, the target, and whether it is met."""
    ratio = ours / theirs
    is_met = None if target is None else ratio >= target
    judged = ("", caveat.strip()) if is_met is None else (f"{target:g}x", verdict(is_met) + caveat)
    bench.report.row(table, label, number(ours), number(theirs), f"{ratio:.2f}x", *judged)
    bench.report.record(label, rate=ours, against=theirs, ratio=ratio, target=target, met=is_met)


def limit_row(
    bench: Bench, table: Table, label: str, value: float, limit: float, show: Callable[[float], str]
) -> None:
    """A row of LIMITS_COLUMNS."""
    bench.report.row(table, label, show(value), f"under {show(limit)}", verdict(value < limit))
    bench.report.record(label, value=value, limit=limit, met=value < limit)


def costs_rows(bench: Bench, workload: str, outcomes: Mapping[str, Sequence[Run]]) -> None:
    for name, runs in outcomes.items():
        rates = [run.per_second for run in runs]
        anonymous = [run.anonymous_bytes for run in runs if run.anonymous_bytes is not None]
        checkpoints = [run.checkpoints for run in runs if run.checkpoints is not None]
        bench.report.row(
            COSTS,
            workload,
            name,
            f"{number(min(rates))} to {number(max(rates))}",
            number(statistics.median(run.p99_ms for run in runs)),
            number(statistics.median(run.cpu_us_per_operation for run in runs)),
            mebibytes(max(run.peak_bytes for run in runs)),
            mebibytes(max(anonymous)) if anonymous else "",
            str(min(checkpoints)) if checkpoints else "",
            f"{statistics.median(run.server_busy for run in runs):.0%}",
            f"{statistics.median(run.client_busy for run in runs):.0%}",
        )
