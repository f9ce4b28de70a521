"""pgbench with 64 clients, against PostgreSQL and against a server that does nothing."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .. import tools
from ..bench import Bench, Workload
from ..charts import Chart
from ..compare import (
    alternate,
    checkpoint_caveat,
    costs_rows,
    describe_run,
    early_checkpoints,
    early_checkpoints_note,
    median_rate,
    ratio_row,
)
from ..datasets import STANDARD, check_standard
from ..load import Plan, Run, measure, pgbench
from ..report import Table
from ..servers import Nothing, Server

CLIENTS = 64
READ_SECONDS = 5
WRITE_SECONDS = 12

RATIOS = Table(
    f"One server core, {CLIENTS} clients",
    ("Workload", "Dolerite, per second", "PostgreSQL, per second", "Ratio", "Target", "Met"),
    f"""\
`pgbench -n -M prepared -c {CLIENTS}` on a million rows. Every write is synced before it is acknowledged.
point-pipelined counts statements, 16 to a pipeline. point-simple is `-M simple`, where each
statement comes as text with its key in it.
{early_checkpoints_note("128 MiB for insert and 16 MiB for update")}""",
)
CEILING = Table(
    "Against a server that does nothing",
    ("Workload", "Dolerite, per second", "Doing nothing, per second", "Ratio", "Target", "Met"),
    """\
That server reads each request and sends a fixed row, so its cost is the kernel's. Where pgbench is the limit
for both, the rate per second of the server's CPU time shows what is left between them.""",
)
CHART = Chart(
    "pgbench", "pgbench", f"Statements per second on one server core, {CLIENTS} clients. Writes are durable."
)
NOTHING = "Doing nothing"


@dataclass(frozen=True)
class Case:
    script: str
    target: float
    log_share: float
    statements: int = 1
    inserts: int = 0
    updates: int = 0
    checkpoint_log_size: str = ""
    protocol: str = "prepared"
    share_of_nothing: float | None = None

    @property
    def is_write(self) -> bool:
        return bool(self.inserts or self.updates)

    def plan(self, bench: Bench) -> Plan:
        return bench.plan(WRITE_SECONDS if self.is_write else READ_SECONDS, self.log_share)

    def flags(self, plan: Plan) -> tuple[str, ...]:
        return early_checkpoints(plan, self.checkpoint_log_size) if self.is_write else ()


CASES = {
    "point": Case("point.sql", target=6.5, log_share=0.05, share_of_nothing=0.85),
    "point-pipelined": Case("point-pipelined.sql", target=5.5, log_share=0.25, statements=16),
    "range": Case("range.sql", target=4.5, log_share=0.1),
    "insert": Case("insert.sql", target=3, log_share=0.1, inserts=1, checkpoint_log_size="128MiB"),
    "update": Case("update.sql", target=6, log_share=0.1, updates=1, checkpoint_log_size="16MiB"),
    "point-simple": Case("point.sql", target=4, log_share=0.1, protocol="simple"),
}


def _compare(name: str, bench: Bench) -> None:
    case = CASES[name]
    plan = case.plan(bench)

    def load(server: Server | Nothing) -> Run:
        client = pgbench(server, tools.WORKLOADS / case.script, CLIENTS, f"--protocol={case.protocol}")
        return measure(server, client, plan, case.statements)

    def run(server: Server, flags: tuple[str, ...] = ()) -> Run:
        with server.running(STANDARD, flags):
            result = load(server)
            check_standard(server, case.inserts * result.transactions, case.updates * result.transactions)
        return result

    def run_nothing() -> Run:
        assert bench.generator
        with Nothing.running(bench.rig, bench.generator) as server:
            return load(server)

    sides: dict[str, Callable[[], Run]] = {
        "Dolerite": partial(run, bench.dolerite, case.flags(plan)),
        "PostgreSQL": partial(run, bench.postgres),
    }
    if case.share_of_nothing:
        sides[NOTHING] = run_nothing
    runs = alternate(bench, name, sides, describe_run)
    rates = {side: median_rate(each) for side, each in runs.items()}
    caveat = checkpoint_caveat(runs["Dolerite"]) if case.is_write else ""
    ratio_row(bench, RATIOS, name, rates["Dolerite"], rates["PostgreSQL"], case.target, caveat)
    if case.share_of_nothing:
        label = f"{name}, against nothing"
        ratio_row(bench, CEILING, label, rates["Dolerite"], rates[NOTHING], case.share_of_nothing)
        ours, theirs = (
            statistics.median(1e6 / one.cpu_us_per_operation for one in runs[side])
            for side in ("Dolerite", NOTHING)
        )
        ratio_row(bench, CEILING, f"{label}, per CPU-second", ours, theirs, None)
    costs_rows(bench, name, runs)
    for side, rate in rates.items():
        bench.report.plot(CHART, name, side, "", rate)
    bench.report.record(name, plan=plan, dolerite_flags=case.flags(plan))


WORKLOADS: dict[str, Workload] = {name: partial(_compare, name) for name in CASES}
