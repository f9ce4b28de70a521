"""Three nodes and then six, each held to the same share of a CPU, as a stand-in for machines."""

import csv
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

from ..bench import Bench, Workload
from ..cgroups import PERIOD_US, Cgroup, NoCgroupError, cgroups
from ..charts import Chart
from ..clusters import FOUNDERS, Cluster, Together, wait_until
from ..compare import alternate, early_checkpoints, early_checkpoints_note
from ..datasets import STANDARD
from ..load import Plan, Run, Second, generator_for, measure, target
from ..process import BenchError, Command, run, say
from ..report import Table, number, verdict
from ..servers import DATABASE, Dolerite

SIZES = (FOUNDERS, 2 * FOUNDERS)
SHARDS = 12
DATABASES = [f"d{index}" for index in range(96)]
RECORDS = 1000
QUICK_RECORDS = 100
FIELDS = 10
FIELD_BYTES = 100
CLIENTS = 2 * len(DATABASES)
READERS_PER_NODE = 32
# Six nodes and the client must leave the two CPUs some idle time. A read costs the client as much as a node.
MIX_SHARE = 0.2
READ_SHARE = 0.125
CPUS = 2
SATURATED = 0.9

ON_LEADERS = "YCSB-A, clients on their database's leader"
ANYWHERE = "YCSB-A, clients on any node"
LOCAL_READS = "Local reads of one database"

RATIOS = Table(
    "From three simulated machines to six",
    ("Workload", "3 nodes, per second", "6 nodes, per second", "Ratio", "Target", "Met"),
    f"""\
These are simulated machines: processes that share {CPUS} CPUs, one disk and loopback with their client.
A cgroup holds each to the same share of one CPU in every {PERIOD_US // 1000} ms: {MIX_SHARE:.0%} for YCSB-A
and {READ_SHARE:.1%} for reads. YCSB-A is half reads of a row of {FIELDS} fields of {FIELD_BYTES} bytes and
half updates of one field, on zipfian keys. It has {CLIENTS} clients and {len(DATABASES)} databases of
{RECORDS:,} rows, on {SHARDS} shards of 3 replicas. The reads are by key, with `read_consistency = local` and
{READERS_PER_NODE} clients on each node; the three that join are read replicas.
{early_checkpoints_note("1 MiB")}""",
)
COSTS = Table(
    "Simulated machines: latency and CPU",
    (
        "Workload",
        "Nodes",
        "Slowest to fastest run, per second",
        "p99, ms",
        "Busiest node's CPU per operation, µs",
        "All nodes' CPU per operation, µs",
        "Idlest to busiest node, of one CPU",
        f"Nodes and client, of {CPUS} CPUs",
    ),
    """\
Medians of the runs. A node's CPU time is divided by the whole cluster's operations, so the busiest node's
halves when the work is spread perfectly. Latency includes the waits for the next quota.""",
    is_detail=True,
)
CHART = Chart(
    "scale",
    "From three simulated machines to six",
    "Operations per second. Each node has the same CPU quota.",
)


@dataclass(frozen=True)
class Outcome:
    run: Run
    nodes_busy: list[float]
    has_quota: bool
    has_checkpoint: bool

    @property
    def busiest_us(self) -> float:
        return max(self.nodes_busy) / self.run.per_second * 1e6

    @property
    def machine_busy(self) -> float:
        return (self.run.server_busy + self.run.client_busy) / CPUS


Outcomes = dict[str, Outcome]
"""What one cluster gave, by label."""


@contextmanager
def _quotas(bench: Bench, count: int, share: float) -> Iterator[list[Cgroup]]:
    """One for each node, or none."""
    with ExitStack() as stack:
        try:
            groups = stack.enter_context(cgroups("cpu", count))
        except NoCgroupError as error:
            say(f"scale: no CPU quota, since {error}")
            bench.report.conditions["Simulated machines"] = f"**no CPU quota**, since {error}"
            groups = []
        for group in groups:
            group.limit_cpu(share)
        yield groups


def _measure(cluster: Cluster, quotas: Sequence[Cgroup], client: Command, plan: Plan) -> Outcome:
    """The quotas start here, so that filling the nodes has the whole machine."""
    for quota, node in zip(quotas, cluster.nodes, strict=False):
        quota.add(node.process.pid)
    readings: list[tuple[float, list[float]]] = []

    def read(second: Second) -> None:
        readings.append((second.seen_at, [node.cpu_seconds() for node in cluster.nodes]))

    nodes = Together(cluster.nodes)
    manifests = nodes.manifest_versions()
    result = measure(nodes, client, plan, on_second=read)
    (began, before), *_, (ended, after) = readings[-len(result.each_second) - 1 :]
    busy = [(last - first) / (ended - began) for first, last in zip(before, after, strict=True)]
    return Outcome(result, busy, bool(quotas), nodes.manifest_versions() != manifests)


def _fill(bench: Bench, node: Dolerite, records: int) -> None:
    """Each value starts with its key and its field's number, which is what the generator checks."""
    columns = ", ".join(f"field{field} TEXT" for field in range(FIELDS))
    values = ", ".join(
        f"substr('user' || x || ':{field}:' || hex(randomblob({FIELD_BYTES // 2})), 1, {FIELD_BYTES})"
        for field in range(FIELDS)
    )
    table = f"""
        CREATE TABLE usertable (ycsb_key TEXT PRIMARY KEY, {columns});
        WITH RECURSIVE c(x) AS (SELECT 0 UNION ALL SELECT x + 1 FROM c WHERE x + 1 < {records})
        INSERT INTO usertable SELECT 'user' || x, {values} FROM c;
    """
    script = "".join(f"CREATE DATABASE {name};\n\\c {name}\n{table}\n" for name in DATABASES)
    node.script(bench.file("scale.sql", script))


def _leaders(cluster: Cluster) -> dict[str, str]:
    """The name of each database's leader."""
    node = cluster.nodes[0]
    listing = run(node.psql("--csv", "--pset=tuples_only=off", "-c", "SHOW DATABASES"), node.rig.client_cpu)
    rows = {row["name"]: row["leader"] for row in csv.DictReader(listing.splitlines())}
    if leaderless := [name for name in DATABASES if not rows.get(name)]:
        raise BenchError(f"SHOW DATABASES names no leader for {', '.join(leaderless)}")
    return {name: rows[name] for name in DATABASES}


def _mix_on(bench: Bench, plan: Plan, size: int) -> Outcomes:
    assert bench.generator
    records = QUICK_RECORDS if bench.is_quick else RECORDS
    cluster = Cluster(bench, early_checkpoints(plan, "1MiB"), [f"--shards={SHARDS}", "--replicas=3"])
    with _quotas(bench, size, MIX_SHARE) as quotas, cluster.running():
        _fill(bench, cluster.nodes[0], records)
        cluster.grow(size - FOUNDERS)
        wait_until(cluster.is_balanced, "the shards were not spread evenly")
        leaders = _leaders(cluster)
        say(f"scale-shards: databases by leader: {dict(sorted(Counter(leaders.values()).items()))}")
        # In this order, dealing the clients out gives each node its share of each leader's databases.
        wanted = sorted(DATABASES * (CLIENTS // len(DATABASES)), key=leaders.__getitem__)
        placements = {
            ON_LEADERS: [target(cluster.named(leaders[name]).port, name) for name in wanted],
            ANYWHERE: [target(node.port, name) for name, node in zip(wanted, cycle(cluster.nodes))],
        }
        outcomes = {}
        for label, targets in placements.items():
            client = generator_for(bench.generator, "ycsb-a", CLIENTS, targets)
            outcomes[label] = _measure(cluster, quotas, [*client, f"--records={records}"], plan)
            if label == ON_LEADERS and _leaders(cluster) != leaders:
                raise BenchError("a leader changed during the run, so its clients were on a follower")
        return outcomes


def _reads_on(bench: Bench, plan: Plan, size: int) -> Outcomes:
    assert bench.generator
    with _quotas(bench, size, READ_SHARE) as quotas, Cluster(bench, []).running(STANDARD) as cluster:
        cluster.grow(size - FOUNDERS, ["--read-replica"])
        for node in cluster.nodes:
            # A linearizable read waits until the node has caught up, and this one maps all its rows.
            node.expect("SELECT count(*) FROM t WHERE v < 0", 0)
        targets = [target(node.port, DATABASE) for node in cluster.nodes]
        client = generator_for(bench.generator, "point", READERS_PER_NODE * size, targets)
        return {LOCAL_READS: _measure(cluster, quotas, [*client, "--set=read_consistency=local"], plan)}


def _describe(outcomes: Outcomes) -> str:
    return "; ".join(
        f"{number(one.run.per_second)}/s, busiest node {max(one.nodes_busy):.0%} busy"
        for one in outcomes.values()
    )


def _median(runs: Sequence[Outcome], figure: Callable[[Outcome], float]) -> float:
    return statistics.median(map(figure, runs))


def _ratio_row(bench: Bench, label: str, sides: Sequence[Sequence[Outcome]], goal: float | None) -> None:
    rates = [_median(runs, lambda one: one.run.per_second) for runs in sides]
    costs = [_median(runs, lambda one: one.busiest_us) for runs in sides]
    every = [one for runs in sides for one in runs]
    has_quota = all(one.has_quota for one in every)
    ratio = rates[1] / rates[0] if has_quota else costs[0] / costs[1]
    caveats = {
        "no quota, so by the busiest node's CPU per operation": not has_quota,
        "the machine was saturated": has_quota and any(one.machine_busy > SATURATED for one in every),
        "a run had no checkpoint": label != LOCAL_READS and not all(one.has_checkpoint for one in every),
    }
    shown = f"{ratio:.2f}x" + "".join(f" ({text})" for text, applies in caveats.items() if applies)
    judged = (f"{goal:g}x", verdict(ratio >= goal)) if goal else ("", "")
    bench.report.row(RATIOS, label, *map(number, rates), shown, *judged)
    for size, rate in zip(SIZES, rates, strict=True):
        bench.report.plot(CHART, label, f"{size} nodes", "", rate)
    figures = {"rate": rates[1], "against": rates[0], "busiest_node_us": costs, "has_quota": has_quota}
    bench.report.record(label, **figures, ratio=ratio, target=goal, met=goal and ratio >= goal)


def _costs_row(bench: Bench, label: str, runs: Sequence[Outcome]) -> None:
    rates = [one.run.per_second for one in runs]
    idlest = _median(runs, lambda one: min(one.nodes_busy))
    bench.report.row(
        COSTS,
        label,
        str(len(runs[0].nodes_busy)),
        f"{number(min(rates))} to {number(max(rates))}",
        number(_median(runs, lambda one: one.run.p99_ms)),
        number(_median(runs, lambda one: one.busiest_us)),
        number(_median(runs, lambda one: one.run.cpu_us_per_operation)),
        f"{idlest:.0%} to {_median(runs, lambda one: max(one.nodes_busy)):.0%}",
        f"{_median(runs, lambda one: one.machine_busy):.0%}",
    )


def _compare(
    name: str, run_on: Callable[[Bench, Plan, int], Outcomes], goals: Mapping[str, float | None], bench: Bench
) -> None:
    # Connecting to nodes that have a fraction of a CPU takes a few seconds.
    plan = replace(bench.plan(12, log_share=0.2, quick_seconds=3), warm_up=4)
    sides = {f"{size} nodes": partial(run_on, bench, plan, size) for size in SIZES}
    outcomes = alternate(bench, name, sides, _describe)
    for label, goal in goals.items():
        by_size = [[one[label] for one in runs] for runs in outcomes.values()]
        _ratio_row(bench, label, by_size, goal)
        for runs in by_size:
            _costs_row(bench, label, runs)


WORKLOADS: dict[str, Workload] = {
    "scale-shards": partial(_compare, "scale-shards", _mix_on, {ON_LEADERS: 1.7, ANYWHERE: None}),
    "scale-replicas": partial(_compare, "scale-replicas", _reads_on, {LOCAL_READS: 1.8}),
}
