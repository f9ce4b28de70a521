"""Three nodes on one machine: against PostgreSQL with two standbys, and through the loss of a node."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from .. import tools
from ..bench import Bench, Workload
from ..clusters import Cluster, replicated_postgres
from ..compare import (
    LIMITS_COLUMNS,
    alternate,
    checkpoint_caveat,
    describe_run,
    early_checkpoints,
    early_checkpoints_note,
    limit_row,
    median_rate,
    ratio_row,
)
from ..datasets import STANDARD, check_standard
from ..load import Run, count_in, measure, pgbench
from ..process import finish, run, spawn
from ..report import Table, milliseconds, verdict
from ..servers import Server

CLIENTS = 64
INSERT = tools.WORKLOADS / "insert.sql"
KILLS = 6

RATIOS = Table(
    f"Three nodes on one machine, {CLIENTS} clients",
    ("Workload", "Per second", "Against, per second", "Ratio", "Target", "Met"),
    f"""\
Nothing is pinned: the three servers and pgbench share both CPUs and one disk. Inserts are against PostgreSQL
with two standbys and `synchronous_standby_names = 'ANY 1 (*)'`, whose clients are on the primary.
Linearizable point reads are against `read_consistency = local` on the same follower.
{early_checkpoints_note("128 MiB")}""",
)
LOSSES = Table(
    "Losing a node",
    LIMITS_COLUMNS,
    """\
The pause runs from the leader's kill -9 until a new client of a follower has an insert acknowledged. In the
rolling restart each node gets SIGTERM while it leads, with 16 clients inserting on each of the other two.""",
)


def _inserts(bench: Bench) -> None:
    plan = bench.plan(12, 0.1)

    def insert(server: Server) -> Run:
        result = measure(server, pgbench(server, INSERT, CLIENTS), plan)
        check_standard(server, inserts=result.transactions)
        return result

    def dolerite(is_on_leader: bool) -> Run:
        with Cluster(bench, early_checkpoints(plan, "128MiB")).running(STANDARD) as cluster:
            result = insert(cluster.leader() if is_on_leader else cluster.followers()[0])
            for node in cluster.nodes:
                check_standard(node, inserts=result.transactions)
            return result

    def postgres() -> Run:
        with replicated_postgres(bench, STANDARD) as servers:
            return insert(servers[0])

    sides: dict[str, Callable[[], Run]] = {
        "leader": partial(dolerite, True),
        "follower": partial(dolerite, False),
        "PostgreSQL": postgres,
    }
    runs = alternate(bench, "cluster-insert", sides, describe_run)
    for side in ("leader", "follower"):
        rates = median_rate(runs[side]), median_rate(runs["PostgreSQL"])
        ratio_row(bench, RATIOS, f"insert, clients on a {side}", *rates, 2, checkpoint_caveat(runs[side]))


def _reads(bench: Bench) -> None:
    with Cluster(bench, []).running(STANDARD) as cluster:
        follower = cluster.followers()[0]

        def read(consistency: str) -> Run:
            *client, url = pgbench(follower, tools.WORKLOADS / "point.sql", CLIENTS)
            with_setting = f"{url}&options=-c%20read_consistency%3D{consistency}"
            return measure(follower, [*client, with_setting], bench.plan(5, 0.05))

        sides = {name: partial(read, name) for name in ("linearizable", "local")}
        runs = alternate(bench, "follower-reads", sides, describe_run)
    rates = median_rate(runs["linearizable"]), median_rate(runs["local"])
    ratio_row(bench, RATIOS, "linearizable point reads on a follower", *rates, 0.6)


def _failover(bench: Bench) -> None:
    pauses = []
    with Cluster(bench, []).running(STANDARD) as cluster:
        for number in range(2 if bench.is_quick else KILLS):
            leader, follower = cluster.leader(), cluster.followers()[0]
            began = time.monotonic()
            leader.process.kill()
            follower.sql(f"INSERT INTO users VALUES ({number}, '', '')")
            pauses.append(1000 * (time.monotonic() - began))
            cluster.start(leader)
            cluster.wait_until_healthy()
        check_standard(cluster.nodes[0], inserts=len(pauses))
    label = f"Longest pause in writes over {len(pauses)} kills of the leader"
    limit_row(bench, LOSSES, label, max(pauses), 2000, milliseconds)
    bench.report.record(label, pauses=pauses)


def _rolling_restart(bench: Bench) -> None:
    acknowledged = failed = 0
    with Cluster(bench, []).running(STANDARD) as cluster:
        for number, node in enumerate(cluster.nodes):
            run(
                [node.binary, "cluster", "handover", f"n{number}", "--server", node.http_url("")],
                node.rig.client_cpu,
            )
            commands = [
                pgbench(other, INSERT, 16, "--time=5") for other in cluster.nodes if other is not node
            ]
            with ExitStack() as stack:
                clients = [stack.enter_context(spawn(command, node.rig.client_cpu)) for command in commands]
                time.sleep(1)
                node.stop()
                cluster.start(node)
                cluster.wait_until_healthy()
                # pgbench ends with an error at its first failure, unless that is one to retry.
                for output in map(finish, clients, commands):
                    acknowledged += count_in(output, "number of transactions actually processed")
                    failed += count_in(output, "number of failed transactions")
        check_standard(cluster.nodes[0], inserts=acknowledged)
    bench.report.row(
        LOSSES,
        "Failed requests in a rolling restart",
        f"{failed} of {acknowledged + failed:,}",
        "0",
        verdict(not failed),
    )
    bench.report.record("rolling-restart", acknowledged=acknowledged, failed=failed)


WORKLOADS: dict[str, Workload] = {
    "cluster-insert": _inserts,
    "follower-reads": _reads,
    "failover": _failover,
    "rolling-restart": _rolling_restart,
}
