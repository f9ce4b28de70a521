"""What must hold under strain: latency beside a long query, memory under a huge result, and restart time."""

import os
import signal
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from .. import tools, usage
from ..bench import Bench, Workload
from ..compare import LIMITS_COLUMNS, alternate, costs_rows, describe_run, limit_row
from ..datasets import ROWS, STANDARD, check_standard
from ..load import Run, Second, measure, pgbench
from ..process import STEP_SECONDS, BenchError, Process, deadline, output_of, spawn, tail
from ..report import Table, mebibytes, milliseconds
from ..servers import Dataset, Dolerite, Server
from ..usage import GIB, MIB

CLIENTS = 64
QUICK_DIVISOR = 8
P99_LIMIT_MS = 10
MEMORY_LIMIT = 512 * MIB

ENDLESS_RECURSION = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT max(x) FROM c"
# SQLite counts a whole table in one instruction. With no loop around them, it never calls a progress handler.
MANY_COUNTS = "SELECT " + ", ".join(["(SELECT count(*) FROM filler)"] * 2000)
QUERY_CANCELED = "57014"

FILLER_ROW_BYTES = 1000
FILLER_ROWS = 1_200_000
RESULT_BYTES = 2 * GIB
READ_BYTES_PER_SECOND = 200 * MIB
STALL_SECONDS = 3
LOGGED_INSERTS = 80_000
INSERTS_EACH = 100

PROMISES = Table(
    "Under strain",
    LIMITS_COLUMNS,
    f"""\
Point reads come from {CLIENTS} clients at full speed, on the core that runs the long query. That query starts
inside the measured time, and is still running when it is cancelled afterwards.
The slow client stops for {STALL_SECONDS} s at its first row, then reads at most \
{mebibytes(READ_BYTES_PER_SECOND)} a second.
A restart lasts until the server is ready, with none of its files in the kernel's cache. The large database
may take half as long again as the small one, plus 100 ms.""",
)


def _large(bench: Bench) -> Dataset:
    rows = FILLER_ROWS // (QUICK_DIVISOR if bench.is_quick else 1)
    batches = 12

    def load(server: Server) -> None:
        STANDARD.load(server)
        server.sql("CREATE TABLE filler (bytes BLOB)")
        select = f"SELECT randomblob({FILLER_ROW_BYTES}) FROM t LIMIT {rows // batches}"
        for _ in range(batches):
            server.sql(f"INSERT INTO filler {select}")
        server.expect("SELECT count(*) FROM filler", rows)

    return Dataset("large", load)


def _reads_beside(bench: Bench, query: str) -> Run:
    server = bench.dolerite
    plan = bench.plan(10, log_share=0.1)
    command = server.psql("-vVERBOSITY=sqlstate", "-f", bench.file("long.sql", query))
    reports: list[Second] = []
    started: list[Process] = []
    with ExitStack() as stack:

        def start_after_warm_up(second: Second) -> None:
            reports.append(second)
            if len(reports) == plan.warm_up:
                started.append(stack.enter_context(spawn(command, bench.rig.client_cpu)))

        reads = pgbench(server, tools.WORKLOADS / "point.sql", CLIENTS)
        result = measure(server, reads, plan, on_second=start_after_warm_up)
        (psql,) = started
        psql.send_signal(signal.SIGINT)
        if QUERY_CANCELED not in (output := output_of(psql, command)):
            raise BenchError(f"the long query did not last until it was cancelled:\n{tail(output)[:500]}")
    return result


def _long_query(name: str, label: str, query: str, bench: Bench) -> None:
    with bench.dolerite.running(_large(bench) if query == MANY_COUNTS else STANDARD):
        runs = alternate(bench, name, {"Dolerite": partial(_reads_beside, bench, query)}, describe_run)
    p99 = statistics.median(run.p99_ms for run in runs["Dolerite"])
    limit_row(bench, PROMISES, f"p99 of point reads beside {label}", p99, P99_LIMIT_MS, milliseconds)
    costs_rows(bench, name, runs)


def _slow_reader(bench: Bench) -> None:
    server = bench.dolerite
    half_width = RESULT_BYTES // (QUICK_DIVISOR if bench.is_quick else 1) // ROWS // 2 + 1
    expected = ROWS * (2 * half_width + len("\n"))
    query = f"SELECT hex(zeroblob({half_width})) FROM t"
    with (
        server.running(STANDARD),
        usage.sampling(server.anonymous_bytes) as readings,
        # With FETCH_COUNT psql holds few rows, so a full pipe stops it reading from its socket.
        spawn(server.psql("-vFETCH_COUNT=100", "-c", query), bench.rig.client_cpu) as psql,
        deadline(psql, STEP_SECONDS),
    ):
        assert psql.stdout
        last = psql.stdout.read(1)
        received = len(last)
        time.sleep(STALL_SECONDS)
        began = time.monotonic()
        while chunk := psql.stdout.read(MIB):
            received, last = received + len(chunk), chunk
            time.sleep(max(0, began + received / READ_BYTES_PER_SECOND - time.monotonic()))
        if psql.wait() != 0 or received != expected:
            raise BenchError(f"psql printed {received} bytes, not {expected}, ending with {last[-300:]!r}")
    label = f"Peak `RssAnon` while a slow client reads {mebibytes(received)}"
    limit_row(bench, PROMISES, label, max(readings), MEMORY_LIMIT, mebibytes)
    bench.report.record("slow-reader", result_bytes=received, anonymous_bytes=readings)


@dataclass(frozen=True)
class Restart:
    ms: float
    database_bytes: int
    log_bytes: int

    def label(self) -> str:
        return f"{mebibytes(self.database_bytes)} of database, {mebibytes(self.log_bytes)} of log"


def _crash_and_restart(bench: Bench, dataset: Dataset) -> Restart:
    server = bench.dolerite
    inserts = LOGGED_INSERTS // (QUICK_DIVISOR if bench.is_quick else 1)
    # From one client, so that commits are grouped alike and the log is the same every time.
    statements = (
        "INSERT INTO users SELECT k, '2026-01-01', 'Hello' FROM t "
        f"WHERE id > {done} ORDER BY id LIMIT {INSERTS_EACH};\n"
        for done in range(0, inserts, INSERTS_EACH)
    )
    with server.holding(dataset):
        server.remove_spare_segments()
        with server.started():
            manifest, old_log = server.manifest_version(), server.log_bytes()
            server.script(bench.file("inserts.sql", "".join(statements)))
        if server.manifest_version() != manifest:
            raise BenchError("a checkpoint ran, so the restart would not replay all that was written")
        sizes = server.database_bytes(), server.log_bytes() - old_log
        _drop_from_cache(server)
        with server.started():
            check_standard(server, inserts)
    return Restart(server.start_seconds * 1000, *sizes)


def _drop_from_cache(server: Dolerite) -> None:
    os.sync()
    for path in server.data.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _restart(bench: Bench) -> None:
    datasets = {"small": STANDARD, "large": _large(bench)}
    sides = {name: partial(_crash_and_restart, bench, dataset) for name, dataset in datasets.items()}
    runs = alternate(bench, "restart", sides, lambda one: f"{milliseconds(one.ms)}, {one.label()}")
    small, large = (sorted(side, key=lambda one: one.ms)[len(side) // 2] for side in runs.values())
    bench.report.row(PROMISES, f"Restart after kill -9: {small.label()}", milliseconds(small.ms), "", "")
    limit = 1.5 * small.ms + 100
    limit_row(bench, PROMISES, f"Restart after kill -9: {large.label()}", large.ms, limit, milliseconds)


WORKLOADS: dict[str, Workload] = {
    "long-recursion": partial(_long_query, "long-recursion", "a recursive query", ENDLESS_RECURSION),
    "long-count": partial(_long_query, "long-count", "a long `count(*)`", MANY_COUNTS),
    "slow-reader": _slow_reader,
    "restart": _restart,
}
