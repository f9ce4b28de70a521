"""Read scaling in process, from one thread to one for each CPU, beside stock SQLite."""

import os
import resource
import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..bench import Bench, Workload
from ..cgroups import cgroups
from ..charts import Chart
from ..compare import alternate, ratio_row
from ..in_process import Race, command, race
from ..load import Plan
from ..process import BenchError, Command, run
from ..report import Table, mebibytes, number, verdict
from ..servers import Dataset

ROWS = 5_000_000
QUICK_ROWS = 1_000_000
SECONDS = 3
OVERSIZE = 1.3
# Beyond memory the threads' own must stay small beside the data, which stock SQLite maps only up to 2 GiB.
OVERSIZED_ROWS_PER_CPU = 300_000
OVERSIZED_ROWS = (10_000_000, 60_000_000)
TWO_THREADS = 1.85
CALLS_PER_READ = 1e-4
OURS, STOCK = "Dolerite", "Stock SQLite"

RATIOS = Table(
    "Reads in process",
    ("Query", "Dolerite, per second", "Stock SQLite, per second", "Ratio", "Target", "Met"),
    f"""\
There is no network. Each thread is pinned to a CPU and runs one prepared query, on a table with two integers,
{ROWS:,} rows and an index on one. Every answer is checked. The stock side has WAL and a mapped file; it is
the same build of SQLite, with the same allocator and data. Beyond memory, the table is larger, and a cgroup
allows the process and its cached files 1/{OVERSIZE} of the file's size.""",
)
SCALING = Table(
    "Reads in process: more threads",
    ("Query", "Per second", "One thread, per second", "Ratio", "Target", "Met"),
    "Dolerite against itself. Each physical core gets a thread before any gets a second.",
)
CALLS = Table(
    "Reads in process: system calls",
    ("Query", "Side", "More reads", "More system calls", "Calls per read", "Target", "Met"),
    "`strace -f -c` counts a short and a longer run on two threads. The difference omits start and stop.",
)
TOTAL = Chart("read-scaling", "Read scaling", "Queries per second, in process.", x_axis="threads")
EACH = Chart(
    "read-scaling-per-thread",
    "Read scaling",
    "Queries per second and thread, in process.",
    x_axis="threads",
    is_to_scale=False,
)


@dataclass(frozen=True)
class Case:
    label: str
    query: str
    target: float | None = None
    is_oversized: bool = False


CASES = {
    "read-range": Case("Sum of 10 rows", "range", target=1.2),
    "read-point": Case("One row", "point", target=3),
    "read-constant": Case("SELECT 1", "constant"),
    "read-beyond-memory": Case(f"Sum of 10 rows, data {OVERSIZE}x memory", "range", is_oversized=True),
}


@dataclass(frozen=True)
class Side:
    argument: str
    path: Path
    file: Path
    rows: int

    def reading(self, bench: Bench, plan: Plan, query: str, threads: int) -> Command:
        cpus = ",".join(map(str, bench.cpus[:threads]))
        return command(
            bench, plan, ["read", f"--rows={self.rows}", f"--cpus={cpus}", self.argument, query, self.path]
        )


@contextmanager
def _sides(bench: Bench, rows: int) -> Iterator[dict[str, Side]]:
    """`k` has each number below `rows` once, scattered, and `v` follows from it."""
    script = f"""
        CREATE TABLE t (k INTEGER NOT NULL, v INTEGER NOT NULL);
        WITH RECURSIVE c(x) AS (SELECT 0 UNION ALL SELECT x + 1 FROM c WHERE x + 1 < {rows})
        INSERT INTO t SELECT k, k * 40503 % 65536 FROM (SELECT x * 2654435761 % {rows} AS k FROM c);
        CREATE INDEX t_k ON t (k);
    """
    server, copy = bench.dolerite, bench.rig.scratch / "stock.db"
    with server.holding(Dataset(f"two-columns-{rows}", lambda loading: loading.sql(script))):
        try:
            # As Dolerite's was copied, so that the kernel caches both alike.
            run(["cp", "--reflink=never", server.database_file(), copy], bench.rig.client_cpu)
            os.sync()
            ours = Side("dolerite", server.data, server.database_file(), rows)
            yield {OURS: ours, STOCK: Side("stock", copy, copy, rows)}
        finally:
            copy.unlink(missing_ok=True)


def _rows(bench: Bench, case: Case) -> int:
    if not case.is_oversized:
        return QUICK_ROWS if bench.is_quick else ROWS
    fewest, most = OVERSIZED_ROWS
    wanted = max(3 * QUICK_ROWS if bench.is_quick else fewest, OVERSIZED_ROWS_PER_CPU * len(bench.cpus))
    return min(wanted, most)


def _thread_counts(bench: Bench) -> list[int]:
    """The powers of two, and then all CPUs."""
    most = len(bench.cpus)
    return sorted({1 << power for power in range(most.bit_length())} | {most})


def _within_memory(bench: Bench, _: Side, reading: Command) -> Race:
    return race(reading, bench.rig.server_cpu)


def _beyond_memory(bench: Bench, side: Side, reading: Command) -> Race:
    with side.file.open("rb") as file:
        os.fsync(file)
        # Pages that are cached already would stay charged to another cgroup.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with cgroups("memory", 1) as (group,):
        group.limit_memory(round(side.file.stat().st_size / OVERSIZE))
        run(group.around(["cksum", side.file]), bench.rig.server_cpu)
        blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
        result = race(group.around(reading), bench.rig.server_cpu)
        if resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock == blocks:
            raise BenchError("nothing was read from the disk, so the limit on memory did not hold")
        return result


def _scale(name: str, bench: Bench) -> None:
    case, plan = CASES[name], bench.plan(SECONDS, log_share=0, quick_seconds=1)
    read = _beyond_memory if case.is_oversized else _within_memory
    alone = 0.0
    with _sides(bench, _rows(bench, case)) as sides:
        size = sides[OURS].file.stat().st_size
        label = f"{case.label} ({mebibytes(size)})" if case.is_oversized else case.label
        for threads in _thread_counts(bench):
            contenders: dict[str, Callable[[], Race]] = {
                key: partial(read, bench, side, side.reading(bench, plan, case.query, threads))
                for key, side in sides.items()
            }
            runs = alternate(
                bench, f"{name} x{threads}", contenders, lambda one: f"{number(one.per_second)}/s"
            )
            rates = {key: statistics.median(one.per_second for one in each) for key, each in runs.items()}
            row = f"{label}, {threads} thread{'s' * (threads > 1)}"
            ratio_row(bench, RATIOS, row, rates[OURS], rates[STOCK], case.target)
            if threads == 1:
                alone = rates[OURS]
            else:
                target = TWO_THREADS if threads == 2 and not case.is_oversized else None
                ratio_row(bench, SCALING, f"{row} against 1", rates[OURS], alone, target)
            for key, rate in rates.items():
                bench.report.plot(TOTAL, case.label, key, threads, rate)
                bench.report.plot(EACH, case.label, key, threads, rate / threads)


def _traced(bench: Bench, reading: Command) -> tuple[int, int]:
    """The reads and the system calls of a run."""
    summary = bench.rig.scratch / "strace"
    counting: Command = ["strace", "-f", "-c", "--summary-columns=calls,name", "-o", summary]
    reads = race([*counting, *reading], bench.rig.server_cpu).operations
    return reads, int(summary.read_text().splitlines()[-1].split()[0])


def _system_calls(bench: Bench) -> None:
    if not shutil.which("strace"):
        raise BenchError("install strace to count system calls")
    short = Plan(warm_up=1, seconds=0, log_share=0)
    plans = short, replace(short, seconds=1)
    with _sides(bench, _rows(bench, CASES["read-point"])) as sides:
        for case in (CASES["read-range"], CASES["read-point"]):
            for key, side in sides.items():
                first, second = (_traced(bench, side.reading(bench, plan, case.query, 2)) for plan in plans)
                reads, calls = second[0] - first[0], second[1] - first[1]
                if reads <= 0:
                    raise BenchError("the longer run made no more reads; is the machine busy?")
                is_met = calls / reads < CALLS_PER_READ
                judged = (f"under {CALLS_PER_READ:.4f}", verdict(is_met)) if key == OURS else ("", "")
                figures = f"{reads:,}", f"{calls:,}", f"{max(calls, 0) / reads:.4f}"
                bench.report.row(CALLS, case.label, key, *figures, *judged)
                bench.report.record(f"{case.label}, system calls of {key}", reads=reads, calls=calls)


WORKLOADS: dict[str, Workload] = {name: partial(_scale, name) for name in CASES}
WORKLOADS["read-system-calls"] = _system_calls
