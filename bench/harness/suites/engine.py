"""Five pgbench workloads with 64 clients, against PostgreSQL."""

from dataclasses import dataclass
from functools import partial

from .. import tools
from ..bench import Bench, Workload
from ..compare import alternate, costs_rows, costs_table, describe_run, median_rate, ratio_row
from ..datasets import STANDARD, check_standard
from ..load import Run, measure, pgbench
from ..report import Table
from ..servers import Server

CLIENTS = 64
READ_SECONDS = 5
WRITE_SECONDS = 12
# Updates write so little log that, by default, the first checkpoint is the one that comes after a minute.
EARLY_CHECKPOINTS = ("--checkpoint-log-size", "16MiB")
SECONDS_WITH_A_CHECKPOINT = 70

RATIOS = Table(
    f"One server core, {CLIENTS} clients",
    ("Workload", "Dolerite, per second", "PostgreSQL, per second", "Ratio", "Target", "Met"),
    f"""\
`pgbench -n -M prepared -c {CLIENTS}` on a million rows. Every write is synced before it is acknowledged.
point-pipelined counts statements, 16 to a pipeline. In an update run shorter than \
{SECONDS_WITH_A_CHECKPOINT} s, Dolerite has
`{" ".join(EARLY_CHECKPOINTS)}`, so that it pays for checkpoints, and for more than by default.""",
)
COSTS = costs_table("Latency, CPU and memory")


@dataclass(frozen=True)
class Case:
    name: str
    target: float
    log_share: float
    statements: int = 1
    inserts: int = 0
    updates: int = 0


CASES = (
    Case("point", target=5, log_share=0.05),
    Case("point-pipelined", target=4.5, log_share=0.25, statements=16),
    Case("range", target=4, log_share=0.1),
    Case("insert", target=2.5, log_share=0.1, inserts=1),
    Case("update", target=4, log_share=0.1, updates=1),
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

    flags = EARLY_CHECKPOINTS if case.updates and plan.seconds < SECONDS_WITH_A_CHECKPOINT else ()
    sides = {"Dolerite": partial(run, bench.dolerite, flags), "PostgreSQL": partial(run, bench.postgres)}
    runs = alternate(bench, case.name, sides, describe_run)
    ours, theirs = runs.values()
    caveat = ", but a run had no checkpoint" if is_write and not all(run.checkpoints for run in ours) else ""
    ratio_row(bench, RATIOS, case.name, median_rate(ours), median_rate(theirs), case.target, caveat)
    costs_rows(bench, COSTS, case.name, runs)
    bench.report.record(case.name, plan=plan, dolerite_flags=flags)


WORKLOADS: dict[str, Workload] = {case.name: partial(_compare, case) for case in CASES}
