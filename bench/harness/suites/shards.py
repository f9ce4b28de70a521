"""What shards cost: while nothing happens, and while a database moves between two."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .. import tools
from ..bench import Bench, Workload
from ..clusters import Cluster, Together, wait_until
from ..compare import alternate, describe_run
from ..datasets import STANDARD, check_standard
from ..load import Run, measure, pgbench
from ..process import BenchError
from ..report import Table, mebibytes, milliseconds, number
from ..servers import DATABASE, Dolerite

SHARD_COUNTS = (1, 16, 256)
IDLE_SECONDS = 10
CLIENTS = 16
MOVES = 3

IDLE = Table(
    "Idle shards",
    ("Shards on each of three nodes", "A node's CPU time, of one CPU", "A node's peak memory"),
    f"Means of the three nodes, over {IDLE_SECONDS} s without clients, once the leaders are spread.",
)
MOVING = Table(
    "Moving a database",
    ("The database", "Updates per second", "p99", "Longest update"),
    f"""\
{CLIENTS} clients update the million rows on three nodes, while the database stays or moves {MOVES} times.
Every update is timed, and none may fail. The figures are from the run with the longest.""",
)


def _idle(bench: Bench) -> None:
    seconds = 2 if bench.is_quick else IDLE_SECONDS
    for count in SHARD_COUNTS:
        with Cluster(bench, [], [f"--shards={count}"]).running() as cluster:
            wait_until(cluster.is_balanced, "the shards were not spread evenly")
            nodes = Together(cluster.nodes)
            before = nodes.cpu_seconds()
            time.sleep(seconds)
            busy = (nodes.cpu_seconds() - before) / seconds / len(cluster.nodes)
            peak = nodes.peak_bytes() / len(cluster.nodes)
        bench.report.row(IDLE, str(count), f"{busy:.1%}", mebibytes(peak))
        bench.report.record(f"{count} idle shards", busy=busy, peak_bytes=peak)


def _move_about(node: Dolerite, moves: int, delay: float) -> float:
    """When the last move ended."""
    time.sleep(delay)
    for move in range(moves):
        node.sql(f"ALTER DATABASE {DATABASE} SET SHARD {1 + move % 2}")
    return time.monotonic()


def _updates(bench: Bench, moves: int) -> Run:
    plan = bench.plan(6, log_share=1, quick_seconds=6)
    with Cluster(bench, [], ["--shards=3"]).running(STANDARD) as cluster, ThreadPoolExecutor() as pool:
        wait_until(cluster.is_balanced, "the shards were not spread evenly")
        node, window_ends = cluster.leader(), time.monotonic() + plan.warm_up + plan.seconds
        moving = pool.submit(_move_about, node, moves, plan.warm_up + 1)
        result = measure(node, pgbench(node, tools.WORKLOADS / "update.sql", CLIENTS), plan)
        if moving.result() > window_ends:
            raise BenchError("the moves outlasted the measured time; raise --seconds")
        check_standard(node, updates=result.transactions)
    return result


def _moving(bench: Bench) -> None:
    sides = {"stays": partial(_updates, bench, 0), "moves": partial(_updates, bench, MOVES)}
    for side, runs in alternate(bench, "move-pause", sides, describe_run).items():
        worst = max(runs, key=lambda run: run.max_ms)
        latencies = milliseconds(worst.p99_ms), milliseconds(worst.max_ms)
        bench.report.row(MOVING, side, number(worst.per_second), *latencies)


WORKLOADS: dict[str, Workload] = {"idle-shards": _idle, "move-pause": _moving}
