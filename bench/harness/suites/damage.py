"""What checking and scrubbing pages costs, and how soon a cluster repairs a damaged one."""

import shutil
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import tools
from ..bench import Bench, Workload
from ..clusters import Cluster, wait_until
from ..compare import LIMITS_COLUMNS, alternate, costs_rows, describe_run, limit_row, median_rate
from ..datasets import STANDARD, check_standard
from ..load import Run, measure, pgbench
from ..process import BenchError
from ..report import Table, milliseconds, number
from ..servers import Dolerite
from .engine import CASES, CLIENTS, Case

CHECK_LIMITS = {"point": 0.05, "range": 0.05, "insert": 0.05, "update": 0.05, "point-pipelined": 0.10}
SCRUB_LIMIT = 0.03
REPAIR_LIMIT_MS = 5000
PAGE = 4096
TABLE_LEAF = 13
NO_SCRUB = "--scrub-interval=24d"
ENDLESS_SCRUB = "--scrub-interval=1ms"

TARGETS = Table(
    "Damage",
    LIMITS_COLUMNS,
    f"""\
The workloads are those of the `engine` suite. Checks are measured against {tools.UNCHECKED_RELEASE},
the release that has none, so every other change since then counts too. The scrub runs at its default rate
without a pause between passes. A repair is timed from the query that meets a changed byte until the node's
file has the right one again, unpinned and with all three nodes on this machine.""",
)


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _run(bench: Bench, server: Dolerite, case: Case, *flags: str) -> Run:
    plan = case.plan(bench)
    with server.running(STANDARD, [*case.flags(plan), *flags]):
        client = pgbench(server, tools.WORKLOADS / case.script, CLIENTS)
        result = measure(server, client, plan, case.statements)
        check_standard(server, case.inserts * result.transactions, case.updates * result.transactions)
    return result


def _cost_row(bench: Bench, workload: str, what: str, runs: dict[str, list[Run]], limit: float) -> None:
    without, having = map(median_rate, runs.values())
    label = f"{what}: {number(having)} a second, against {number(without)}"
    limit_row(bench, TARGETS, label, 1 - having / without, limit, _percent)
    costs_rows(bench, workload, runs)


def first_release(bench: Bench) -> Dolerite:
    scratch = bench.rig.scratch / "unchecked"
    scratch.mkdir(exist_ok=True)
    binary = Path(shutil.copy(tools.find_unchecked_release(), scratch / "dolerite-binary"))
    return Dolerite(replace(bench.rig, scratch=scratch), binary)


def _check_cost(name: str, bench: Bench) -> None:
    sides = {
        "without checks": partial(_run, bench, first_release(bench), CASES[name]),
        "with checks": partial(_run, bench, bench.dolerite, CASES[name]),
    }
    runs = alternate(bench, f"check-{name}", sides, describe_run)
    _cost_row(bench, f"check-{name}", f"Lost to the checks, {name}", runs, CHECK_LIMITS[name])


def _scrub_cost(bench: Bench) -> None:
    run = partial(_run, bench, bench.dolerite, CASES["point-pipelined"])
    sides = {"without a scrub": partial(run, NO_SCRUB), "with a scrub": partial(run, ENDLESS_SCRUB)}
    runs = alternate(bench, "scrub-cost", sides, describe_run)
    _cost_row(bench, "scrub-cost", "Lost to the scrub, point-pipelined", runs, SCRUB_LIMIT)


def _milliseconds_to_repair(node: Dolerite) -> float:
    """Changes the last byte of the first leaf of `t`, which belongs to the row with id 1."""
    query = "SELECT k, v FROM t WHERE id = 1"
    expected = node.sql(query)
    first_leaf = "SELECT pageno FROM dbstat WHERE name = 't' AND pagetype = 'leaf' LIMIT 1"
    offset = (int(node.sql(first_leaf)) - 1) * PAGE
    with node.database_file().open("r+b", buffering=0) as file:

        def read() -> bytes:
            file.seek(offset)
            return file.read(PAGE)

        good = read()
        if good[0] != TABLE_LEAF:
            raise BenchError(f"{node.database_file()} does not have the table's leaf yet")
        file.seek(offset + PAGE - 1)
        file.write(bytes([good[-1] ^ 1]))
        time.sleep(0.1)
        began = time.monotonic()
        node.expect(query, expected)
        wait_until(lambda: read() == good, "the page was not repaired")
        return (time.monotonic() - began) * 1000


def _repair(bench: Bench) -> None:
    with Cluster(bench, [NO_SCRUB]).running(STANDARD) as cluster:
        files = [node.database_file() for node in cluster.nodes]
        wait_until(lambda: all(file.exists() for file in files), "the nodes did not get their files")
        sides = {
            "leader": lambda: _milliseconds_to_repair(cluster.leader()),
            "follower": lambda: _milliseconds_to_repair(cluster.followers()[0]),
        }
        for side, times in alternate(bench, "repair", sides, milliseconds).items():
            label = f"Slowest repair of a page on a {side} (median {milliseconds(statistics.median(times))})"
            limit_row(bench, TARGETS, label, max(times), REPAIR_LIMIT_MS, milliseconds)


WORKLOADS: dict[str, Workload] = {
    **{f"check-{name}": partial(_check_cost, name) for name in CHECK_LIMITS},
    "scrub-cost": _scrub_cost,
    "repair": _repair,
}
