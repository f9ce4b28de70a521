"""Dolerite against itself: with ten times the rows, with 1,000 connections, and from second to second."""

import statistics
from dataclasses import replace
from functools import partial

from .. import tools
from ..bench import Bench, Workload
from ..charts import Chart
from ..compare import (
    SECONDS_WITH_A_CHECKPOINT,
    alternate,
    checkpoint_caveat,
    costs_rows,
    describe_run,
    median_rate,
    ratio_row,
)
from ..datasets import ROWS, STANDARD, check_standard, resized
from ..load import Plan, Run, measure, pgbench
from ..process import say
from ..report import Table
from ..servers import Dataset, Server
from .engine import CASES, CLIENTS, Case

NAMES = ("point", "point-pipelined", "range", "insert", "update")
MANY_CLIENTS = 1000
KEPT = 0.7
SLOWEST = 0.5

RATIOS = Table(
    "More rows and more connections",
    ("Workload", "Per second", "As usual, per second", "Ratio", "Target", "Met"),
    f"""\
The pgbench workloads, which as usual have {ROWS:,} rows and {CLIENTS} connections, and the same early
checkpoints. For more rows, insert starts from a table of {ROWS:,} rows against one of ten times that.""",
)
SECONDS = Table(
    "A minute of writes",
    ("Workload", "Slowest second", "Median second", "Ratio", "Target", "Met"),
    f"One run of {SECONDS_WITH_A_CHECKPOINT} s with {CLIENTS} clients and the default settings.",
)
CHART = Chart("each-second", "A minute of writes", "Durable writes in each second.", x_axis="seconds")


def _run(bench: Bench, case: Case, plan: Plan, rows: int, clients: int, users: int = 0) -> Run:
    """`users` rows are in the table of inserts at the start, spread over the keys that it will get."""

    def load(server: Server) -> None:
        server.script(bench.file("schema.sql", resized("schema.sql", rows)))
        if users:
            key = f"{10**18} + id * {8 * 10**18 // users}"
            server.sql(f"INSERT INTO users SELECT {key}, '2026-01-01T00.00.00.000000Z', 'Hello' FROM t")

    server, script = bench.dolerite, bench.file("resized.sql", resized(case.script, rows))
    with server.running(Dataset(f"standard-{rows}-{users}", load), case.flags(plan)):
        result = measure(server, pgbench(server, script, clients), plan, case.statements)
        inserts, updates = case.inserts * result.transactions, case.updates * result.transactions
        check_standard(server, users + inserts, updates, rows)
    return result


def _add_rows(bench: Bench, label: str, case: Case, runs: dict[str, list[Run]]) -> None:
    more, usual = runs.values()
    caveat = checkpoint_caveat([*more, *usual]) if case.is_write else ""
    ratio_row(bench, RATIOS, label, median_rate(more), median_rate(usual), KEPT, caveat)
    costs_rows(bench, label, runs)


def _more_rows(name: str, bench: Bench) -> None:
    case, usual = CASES[name], ROWS // 10 if bench.is_quick else ROWS
    sides = {
        f"{rows:,} rows": partial(_run, bench, case, case.plan(bench), rows, CLIENTS, case.inserts * rows)
        for rows in (10 * usual, usual)
    }
    _add_rows(
        bench, f"{name}, ten times the rows", case, alternate(bench, f"{name}-rows", sides, describe_run)
    )


def _more_clients(name: str, bench: Bench) -> None:
    case = CASES[name]
    # pgbench opens its connections one after the other.
    plan = replace(case.plan(bench), warm_up=3)
    sides = {
        f"{clients:,} connections": partial(_run, bench, case, plan, ROWS, clients)
        for clients in (MANY_CLIENTS, CLIENTS)
    }
    runs = alternate(bench, f"{name}-connections", sides, describe_run)
    _add_rows(bench, f"{name}, {MANY_CLIENTS:,} connections", case, runs)


def _each_second(name: str, bench: Bench) -> None:
    case, server = CASES[name], bench.dolerite
    plan = bench.plan(SECONDS_WITH_A_CHECKPOINT, log_share=0.01, quick_seconds=4)
    with server.running(STANDARD):
        run = measure(server, pgbench(server, tools.WORKLOADS / case.script, CLIENTS), plan)
        check_standard(server, case.inserts * run.transactions, case.updates * run.transactions)
    say(f"{name}-seconds: {describe_run(run)}")
    label, rates = f"{name}, each second", run.each_second
    ratio_row(bench, SECONDS, label, min(rates), statistics.median(rates), SLOWEST, checkpoint_caveat([run]))
    costs_rows(bench, label, {"Dolerite": [run]})
    bench.report.record(label, runs={"Dolerite": [run]})
    for second, rate in enumerate(rates, 1):
        bench.report.plot(CHART, name, "Dolerite", second, rate)


WORKLOADS: dict[str, Workload] = {
    **{f"{name}-rows": partial(_more_rows, name) for name in NAMES},
    **{f"{name}-connections": partial(_more_clients, name) for name in NAMES},
    **{f"{name}-seconds": partial(_each_second, name) for name in NAMES if CASES[name].is_write},
}
