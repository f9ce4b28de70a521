"""YCSB's workloads A to F by go-ycsb and its `pg` driver, on one node and on three, against PostgreSQL."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from .. import tools, usage
from ..bench import Bench, Workload
from ..charts import Chart
from ..clusters import Cluster, Together, replicated_postgres
from ..compare import alternate, early_checkpoints, early_checkpoints_note
from ..load import GRACE_SECONDS, Plan
from ..process import BenchError, Command, deadline, run, spawn, tail
from ..report import Table, mebibytes, number, verdict
from ..servers import DATABASE, HOST, USER, Dataset, Postgres, Server

LETTERS = "abcdef"
RECORDS = 1_000_000
QUICK_RECORDS = 20_000
THREADS = 64
SECONDS = 15
CPU_TARGET = 3
CHECKPOINT_LOG_SIZE = "4MiB"
ENDLESS = 10**12
READS, WRITES = {"READ", "SCAN"}, {"UPDATE", "INSERT"}

RATIOS = Table(
    f"YCSB, {THREADS} threads",
    ("Workload", "Measure", "Dolerite", "PostgreSQL", "Times better", "Target", "Met"),
    f"""\
go-ycsb {tools.GO_YCSB_VERSION} with its `pg` driver, on {RECORDS:,} rows of 10 fields of 100 bytes. Its own
workload files are used as they are: keys are uniform except in D, and a scan in E is of one row. A
read-modify-write in F counts as two operations. One error fails a workload. A spike is a 99.9th percentile
above PostgreSQL's, or a second below half the median. Three nodes are unpinned, and against PostgreSQL with
two standbys and `synchronous_standby_names = 'ANY 1 (*)'`. Clients are on the leader, and CPU time is that of
all three. PostgreSQL has `enable_seqscan = off`, so that E uses the index on both sides.
{early_checkpoints_note(CHECKPOINT_LOG_SIZE)}""",
)
COSTS = Table(
    "YCSB: spread, memory and load",
    ("Workload", "Side", "Slowest to fastest run, per second", "Peak memory", "Servers busy", "Client busy"),
    "Medians of the runs; memory is the most in any run. A client that is 100% busy limits the rate.",
    is_detail=True,
)


@dataclass(frozen=True)
class Run:
    per_second: float
    cpu_us_per_operation: float
    read_p99_ms: float
    write_p99_ms: float
    """0 if there are no writes."""
    p999_ms: float
    each_second: list[float]
    server_busy: float
    client_busy: float
    peak_bytes: int
    has_checkpoint: bool

    @property
    def slowest_share(self) -> float:
        return min(self.each_second) / statistics.median(self.each_second)


@dataclass(frozen=True)
class Tick:
    """One of go-ycsb's reports, which are of all the time since it warmed up."""

    by_operation: dict[str, dict[str, str]]
    seen_at: float
    server_cpu: float
    client_cpu: float

    def count(self, operation: str = "TOTAL") -> int:
        return int(self.by_operation.get(operation, {}).get("Count", 0))

    def milliseconds(self, operations: set[str], percentile: str) -> float:
        rows = (row for name, row in self.by_operation.items() if name in operations)
        return max((int(row[f"{percentile}th(us)"]) / 1000 for row in rows), default=0)


@dataclass(frozen=True)
class Setup:
    """`dolerite` and `postgres` give running servers, with the one that takes clients first."""

    name: str
    label: str
    dolerite: Callable[[Bench, Dataset, Sequence[str]], AbstractContextManager[Sequence[Server]]]
    postgres: Callable[[Bench, Dataset], AbstractContextManager[Sequence[Server]]]

    @property
    def chart(self) -> Chart:
        return Chart(
            self.name,
            f"YCSB on {self.label}",
            f"go-ycsb with {THREADS} threads, durable writes. For CPU and p99, less is better.",
        )


@contextmanager
def _alone(server: Server, dataset: Dataset, flags: Sequence[str] = ()) -> Iterator[Sequence[Server]]:
    with server.running(dataset, flags):
        yield [server]


@contextmanager
def _clustered(bench: Bench, dataset: Dataset, flags: Sequence[str]) -> Iterator[Sequence[Server]]:
    with Cluster(bench, flags).running(dataset) as cluster:
        for node in cluster.nodes:
            # A read waits until its node has been filled.
            node.expect("SELECT count(*) FROM usertable", _records(bench))
        yield [cluster.leader(), *cluster.followers()]


ONE_NODE = Setup(
    "ycsb",
    "one node",
    lambda bench, dataset, flags: _alone(bench.dolerite, dataset, flags),
    lambda bench, dataset: _alone(bench.postgres, dataset),
)
THREE_NODES = Setup("ycsb-cluster", "three nodes", _clustered, replicated_postgres)


def _records(bench: Bench) -> int:
    return QUICK_RECORDS if bench.is_quick else RECORDS


def _go_ycsb(bench: Bench, server: Server, verb: str, letter: str, **more: object) -> Command:
    assert bench.go_ycsb
    properties = {
        "pg.host": HOST,
        "pg.port": server.port,
        "pg.user": USER,
        "pg.db": DATABASE,
        "recordcount": _records(bench),
        "threadcount": THREADS,
        "outputstyle": "json",
        "silence": "false",
        # It would otherwise offer its profiler on every interface.
        "debug.pprof": f"{HOST}:0",
    } | more
    options = [f"--prop={name}={value}" for name, value in properties.items()]
    workload = bench.go_ycsb / "workloads" / f"workload{letter}"
    return [bench.go_ycsb / "bin" / "go-ycsb", verb, "pg", "-P", workload, *options]


def _load(bench: Bench, server: Server) -> None:
    output = run(_go_ycsb(bench, server, "load", "a"), server.rig.client_cpu)
    if _is_error(output):
        raise BenchError(f"go-ycsb could not load {server.name}:\n{tail(output)}")
    server.expect("SELECT count(*) FROM usertable", _records(bench))
    if isinstance(server, Postgres):
        # The scans of E have no ORDER BY. For those it would choose to read the table, many times slower.
        server.sql(f"ALTER DATABASE {DATABASE} SET enable_seqscan = off")


def _is_error(output: str) -> bool:
    """go-ycsb goes on after one, and ends with status 0."""
    return "operation err" in output or "_ERROR" in output


def _measure(bench: Bench, servers: Sequence[Server], letter: str, plan: Plan) -> Run:
    """go-ycsb has no limit on time, so it is killed at the report that ends the run."""
    together, output, ticks = Together(servers), "", list[Tick]()
    client = _go_ycsb(bench, servers[0], "run", letter, operationcount=ENDLESS, warmuptime=plan.warm_up)
    manifests = together.manifest_versions()
    with (
        spawn([*client, "--interval=1"], together.rig.client_cpu) as process,
        deadline(process, plan.total_seconds + GRACE_SECONDS),
    ):
        assert process.stdout
        for line in process.stdout:
            output += line
            if _is_error(line):
                break
            if line.startswith("[{"):
                rows = {row["Operation"]: row for row in json.loads(line)}
                ticks.append(
                    Tick(rows, time.monotonic(), together.cpu_seconds(), usage.cpu_seconds(process.pid))
                )
            if len(ticks) > plan.seconds:
                break
        if len(ticks) <= plan.seconds or ticks[-1].count() == ticks[0].count():
            raise BenchError(f"go-ycsb failed on {servers[0].name}:\n{tail(output)}")
        result = _summarize(ticks, together.peak_bytes(), together.manifest_versions() != manifests)
    _check(bench, servers[0], ticks[-1].count("INSERT"))
    return result


def _summarize(ticks: Sequence[Tick], peak_bytes: int, has_checkpoint: bool) -> Run:
    first, last = ticks[0], ticks[-1]
    operations, elapsed = last.count() - first.count(), last.seen_at - first.seen_at
    return Run(
        per_second=operations / elapsed,
        cpu_us_per_operation=(last.server_cpu - first.server_cpu) / operations * 1e6,
        read_p99_ms=last.milliseconds(READS, "99"),
        write_p99_ms=last.milliseconds(WRITES, "99"),
        p999_ms=last.milliseconds({"TOTAL"}, "99.9"),
        # Its reports are a second apart, however late they are seen.
        each_second=[tick.count() - before.count() for before, tick in pairwise(ticks)],
        server_busy=(last.server_cpu - first.server_cpu) / elapsed,
        client_busy=(last.client_cpu - first.client_cpu) / elapsed,
        peak_bytes=peak_bytes,
        has_checkpoint=has_checkpoint,
    )


def _check(bench: Bench, server: Server, inserts: int) -> None:
    """go-ycsb does not look at what it reads. Nor does it count the inserts of its warm-up."""
    is_whole = " AND ".join(f"length(field{field}) = 100" for field in range(10))
    found = server.sql(f"SELECT count(*), count(*) FILTER (WHERE {is_whole}) FROM usertable")
    rows, whole = map(int, found.split("|"))
    if rows != whole or rows < _records(bench) + inserts:
        raise BenchError(f"after {inserts} inserts {server.name} has {rows} rows, of which {whole} are whole")


def _describe(one: Run) -> str:
    busy = f"servers {one.server_busy:.0%} busy, client {one.client_busy:.0%}"
    return f"{number(one.per_second)}/s, {number(one.cpu_us_per_operation)} µs of CPU each, {busy}"


def _median(runs: Sequence[Run], figure: str) -> float:
    return statistics.median(float(getattr(one, figure)) for one in runs)


def _add_rows(bench: Bench, setup: Setup, letter: str, runs: dict[str, list[Run]]) -> None:
    label = f"{letter.upper()}, {setup.label}"
    has_writes = bool(runs["Dolerite"][0].write_p99_ms)
    lacks_checkpoint = has_writes and not all(one.has_checkpoint for one in runs["Dolerite"])
    measures: list[tuple[str, str, float | None]] = [
        ("Operations per second", "per_second", None),
        ("Server CPU per operation, µs", "cpu_us_per_operation", CPU_TARGET),
        ("p99 of reads, ms", "read_p99_ms", 1),
        *[("p99 of writes, ms", "write_p99_ms", 1)] * has_writes,
        *[("p99.9, ms", "p999_ms", 1)] * (letter == "d"),
    ]
    for measure, figure, target in measures:
        ours, theirs = (_median(each, figure) for each in runs.values())
        ratio = ours / theirs if figure == "per_second" else theirs / ours
        caveat = "(a run had no checkpoint)" * lacks_checkpoint
        judged = (f"{target:g}x", verdict(ratio >= target)) if target else ("", caveat)
        bench.report.row(RATIOS, label, measure, number(ours), number(theirs), f"{ratio:.2f}x", *judged)
        figures = {"ratio": ratio, "target": target, "met": target and ratio >= target}
        bench.report.record(f"YCSB {label}: {measure}", value=ours, against=theirs, **figures)
        if figure != "p999_ms":
            for side, value in zip(runs, (ours, theirs), strict=True):
                bench.report.plot(setup.chart, measure, side, letter.upper(), value)
    if letter == "d":
        shares = [min(one.slowest_share for one in each) for each in runs.values()]
        cells = *(f"{share:.0%}" for share in shares), "", "50%", verdict(shares[0] >= 0.5)
        bench.report.row(RATIOS, label, "Slowest second of any run, of its median", *cells)
    for side, each in runs.items():
        rates = [one.per_second for one in each]
        busy = (f"{_median(each, figure):.0%}" for figure in ("server_busy", "client_busy"))
        spread, peak = f"{number(min(rates))} to {number(max(rates))}", max(one.peak_bytes for one in each)
        bench.report.row(COSTS, label, side, spread, mebibytes(peak), *busy)


def _compare(setup: Setup, letter: str, bench: Bench) -> None:
    plan, dataset = bench.plan(SECONDS, log_share=0), Dataset("ycsb", partial(_load, bench))

    def run_on(start: Callable[[], AbstractContextManager[Sequence[Server]]]) -> Run:
        with start() as servers:
            return _measure(bench, servers, letter, plan)

    flags = early_checkpoints(plan, CHECKPOINT_LOG_SIZE)
    sides = {
        "Dolerite": partial(run_on, partial(setup.dolerite, bench, dataset, flags)),
        "PostgreSQL": partial(run_on, partial(setup.postgres, bench, dataset)),
    }
    _add_rows(bench, setup, letter, alternate(bench, f"{setup.name}-{letter}", sides, _describe))


def _workloads(setup: Setup) -> dict[str, Workload]:
    return {f"{setup.name}-{letter}": partial(_compare, setup, letter) for letter in LETTERS}


ON_ONE_NODE = _workloads(ONE_NODE)
ON_THREE_NODES = _workloads(THREE_NODES)
