"""Five pgbench workloads with 64 clients, against PostgreSQL."""

from dataclasses import dataclass
from functools import partial

from .. import tools
from ..bench import Bench, Workload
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
from ..load import Run, measure, pgbench
from ..report import Table
from ..servers import Server

CLIENTS = 64
READ_SECONDS = 5
WRITE_SECONDS = 12

RATIOS = Table(
    f"One server core, {CLIENTS} clients",
    ("Workload", "Dolerite, per second", "PostgreSQL, per second", "Ratio", "Target", "Met"),
    f"""\
`pgbench -n -M prepared -c {CLIENTS}` on a million rows. Every write is synced before it is acknowledged.
point-pipelined counts statements, 16 to a pipeline.
{early_checkpoints_note("128 MiB for insert and 16 MiB for update")}""",
)


@dataclass(frozen=True)
class Case:
    name: str
    target: float
    log_share: float
    statements: int = 1
    inserts: int = 0
    updates: int = 0
    checkpoint_log_size: str = ""


CASES = (
    Case("point", target=5, log_share=0.05),
    Case("point-pipelined", target=4.5, log_share=0.25, statements=16),
    Case("range", target=4, log_share=0.1),
    Case("insert", target=2.5, log_share=0.1, inserts=1, checkpoint_log_size="128MiB"),
    Case("update", target=4, log_share=0.1, updates=1, checkpoint_log_size="16MiB"),
)


def _compare(case: Case, bench: Bench) -> None:
    is_write = bool(case.inserts or case.updates)
    plan = bench.plan(WRITE_SECONDS if is_write else READ_SECONDS, case.log_share)

    def run(server: Server, flags: tuple[str, ...] = ()) -> Run:
        with server.running(STANDARD, flags):
            client = pgbench(server, tools.WORKLOADS / f"{case.name}.sql", CLIENTS)
            result = measure(server, client, plan, case.statements)
            check_standard(server, case.inserts * result.transactions, case.updates * result.transactions)
        return result

    flags = early_checkpoints(plan, case.checkpoint_log_size) if is_write else ()
    sides = {"Dolerite": partial(run, bench.dolerite, flags), "PostgreSQL": partial(run, bench.postgres)}
    runs = alternate(bench, case.name, sides, describe_run)
    ours, theirs = runs.values()
    caveat = checkpoint_caveat(ours) if is_write else ""
    ratio_row(bench, RATIOS, case.name, median_rate(ours), median_rate(theirs), case.target, caveat)
    costs_rows(bench, case.name, runs)
    bench.report.record(case.name, plan=plan, dolerite_flags=flags)


WORKLOADS: dict[str, Workload] = {case.name: partial(_compare, case) for case in CASES}
