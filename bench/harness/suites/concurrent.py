"""Interactive transactions from 32 clients: plain BEGIN, BEGIN CONCURRENT and PostgreSQL."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
from ..process import run
from ..report import Table, number, verdict
from ..servers import Dataset, Server

CLIENTS = 32
SCALE = 10
PLAIN, CONCURRENT, POSTGRES = "BEGIN", "BEGIN CONCURRENT", "PostgreSQL"

THINK_TIME = """\
\\set id random(1, 1000000)
\\set user random(1000000000000000000, 9000000000000000000)
BEGIN;
UPDATE t SET v = v + 1 WHERE id = :id;
\\sleep 5 ms
INSERT INTO users VALUES (:user, '2026-01-01T00.00.00.000000Z', 'Hello');
COMMIT;
"""
HOT_ROW = """\
BEGIN;
SELECT v FROM t WHERE id = 1 \\gset
\\set next :v + 1
UPDATE t SET v = :next WHERE id = 1;
COMMIT;
"""

RATIOS = Table(
    f"Interactive transactions, {CLIENTS} clients",
    ("Workload", "Commits per second", "The other, per second", "Ratio", "Target", "Met"),
    f"""\
think-time updates a random row, waits 5 ms in the client, inserts a row and commits. tpcb is pgbench's own
script at scale {SCALE}. PostgreSQL runs both at its default, READ COMMITTED; Dolerite is serializable.
{early_checkpoints_note("16 MiB")}""",
)
RETRIES = Table(
    "Retries",
    ("Workload", "Side", "Commits per second", "Transactions retried", "Retries per commit"),
    "pgbench retries a conflict until it commits (`--max-tries=0`). Retries are summed over all runs.",
)
FAIRNESS = Table(
    "One hot row",
    ("Side", "Fewest commits of a client", "Most commits", "Longest transaction, ms", "No client starves"),
    """\
Every client reads the same row and writes back its value plus one. PostgreSQL runs at REPEATABLE READ, its
weakest level that loses no update. The figures are from the run with the fewest; a client starves if it
commits nothing in the measured time.""",
)


@dataclass(frozen=True)
class Case:
    name: str
    script: str
    dataset: Dataset
    check: Callable[[Server, int], None]
    """Is given the number of commits."""
    seconds: int
    log_share: float = 1
    postgres_begin: str = "BEGIN"


def _run_sides(bench: Bench, case: Case) -> dict[str, list[Run]]:
    plan = bench.plan(case.seconds, case.log_share)
    assert case.script.count("BEGIN;") == 1

    def run_side(server: Server, begin: str, flags: tuple[str, ...] = ()) -> Run:
        script = bench.file("transaction.sql", case.script.replace("BEGIN;", f"{begin};"))
        with server.running(case.dataset, flags):
            client = pgbench(server, script, CLIENTS, "--max-tries=0", f"--define=scale={SCALE}")
            result = measure(server, client, plan, retrying_clients=CLIENTS)
            case.check(server, result.transactions)
        return result

    flags = early_checkpoints(plan, "16MiB")
    sides = {begin: partial(run_side, bench.dolerite, begin, flags) for begin in (PLAIN, CONCURRENT)}
    sides[POSTGRES] = partial(run_side, bench.postgres, case.postgres_begin)
    return alternate(bench, case.name, sides, lambda one: f"{describe_run(one)}, {one.retries:,} retries")


def _detail_rows(bench: Bench, name: str, runs: dict[str, list[Run]]) -> None:
    for side, results in runs.items():
        commits = sum(result.transactions for result in results)
        retried = sum(result.retried for result in results) / commits
        retries = sum(result.retries for result in results) / commits
        bench.report.row(
            RETRIES, name, side, number(median_rate(results)), f"{retried:.1%}", f"{retries:.2f}"
        )
    costs_rows(bench, name, runs)


def _compare(bench: Bench, case: Case, targets: dict[tuple[str, str], float]) -> None:
    runs = _run_sides(bench, case)
    for (side, other), target in targets.items():
        rates = median_rate(runs[side]), median_rate(runs[other])
        label = f"{case.name}: {side} against {other}"
        ratio_row(bench, RATIOS, label, *rates, target, checkpoint_caveat(runs[side]))
    _detail_rows(bench, case.name, runs)


def _think_time(bench: Bench) -> None:
    case = Case("think-time", THINK_TIME, STANDARD, lambda server, n: check_standard(server, n, n), seconds=4)
    _compare(bench, case, {(CONCURRENT, PLAIN): 15, (CONCURRENT, POSTGRES): 1})


def _load_tpcb(server: Server) -> None:
    run([server.rig.program("pgbench"), "-i", "-q", "-s", SCALE, server.url()], server.rig.client_cpu)


def _check_tpcb(server: Server, commits: int) -> None:
    server.expect("SELECT count(*) FROM pgbench_history", commits)
    total = server.sql("SELECT sum(delta) FROM pgbench_history")
    for table, rows in (("accounts", 100_000), ("tellers", 10), ("branches", 1)):
        query = f"SELECT count(*), sum({table[0]}balance) FROM pgbench_{table}"
        server.expect(query, f"{rows * SCALE}|{total}")


def _tpcb(bench: Bench) -> None:
    script = run([bench.rig.program("pgbench"), "--show-script=tpcb-like"], bench.rig.client_cpu)
    case = Case("tpcb", script, Dataset("tpcb", _load_tpcb), _check_tpcb, seconds=6, log_share=0.25)
    _compare(bench, case, {(PLAIN, POSTGRES): 1, (CONCURRENT, POSTGRES): 2})


def _commits_by_client(result: Run) -> list[int]:
    return [result.logged_by_client.get(client, 0) for client in range(CLIENTS)]


def _hot_row(bench: Bench) -> None:
    def check(server: Server, commits: int) -> None:
        check_standard(server, updates=commits)

    case = Case(
        "hot-row", HOT_ROW, STANDARD, check, 3, postgres_begin="BEGIN ISOLATION LEVEL REPEATABLE READ"
    )
    runs = _run_sides(bench, case)
    for side, results in runs.items():
        worst = min(results, key=lambda result: min(_commits_by_client(result)))
        fewest, most = min(_commits_by_client(worst)), max(_commits_by_client(worst))
        bench.report.row(
            FAIRNESS, side, f"{fewest:,}", f"{most:,}", number(worst.max_ms), verdict(fewest > 0)
        )
        bench.report.record(f"hot-row: {side}", fewest=fewest, most=most, met=fewest > 0)
    _detail_rows(bench, case.name, runs)


WORKLOADS: dict[str, Workload] = {"think-time": _think_time, "tpcb": _tpcb, "hot-row": _hot_row}
