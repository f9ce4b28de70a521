"""Other ways in: many databases, COPY, and Hrana."""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from .. import usage
from ..bench import Bench, Workload
from ..compare import (
    LIMITS_COLUMNS,
    alternate,
    checkpoint_caveat,
    costs_rows,
    describe_run,
    early_checkpoints,
    early_checkpoints_note,
    limit_row,
    median_rate,
    ratio_row,
)
from ..datasets import EMPTY, ROWS, STANDARD, users_schema
from ..load import Run, generator, measure
from ..process import BenchError, finish, run, say, spawn
from ..report import Table, mebibytes, milliseconds, number
from ..servers import DATABASE, Dataset, Server
from ..usage import GIB

CLIENTS = 64
DATABASES = 10_000
QUICK_DATABASES = 500
PSQL_PROCESSES = 8
DESCRIPTOR_LIMIT = 1024
SPREAD_NAMES = [f"d{index}" for index in range(CLIENTS)]

MANY = Table(
    "Many databases",
    LIMITS_COLUMNS,
    f"""\
{PSQL_PROCESSES} clients create the databases, put a row in each and read every row back. Memory (`VmHWM`)
and descriptors are the most in that time. A start may take three times an empty server's, plus a second.""",
)
RATIOS = Table(
    "Other ways in",
    ("Workload", "Per second", "The other, per second", "Ratio", "Target", "Met"),
    f"""\
Inserts and point reads have the same client on both sides, `bench/load`, with {CLIENTS} connections.
A Hrana read is one `POST /v2/pipeline` of `execute` and `close`. COPY counts rows: psql sends a million as
text, and the time includes the commit.
{early_checkpoints_note("64 MiB")}""",
)


def _for_each(bench: Bench, count: int, statements: Callable[[int], str]) -> list[str]:
    """Runs the psql commands for each number below `count`, and returns all lines of output."""
    with ExitStack() as stack:
        running = []
        for first in range(PSQL_PROCESSES):
            text = "".join(map(statements, range(first, count, PSQL_PROCESSES)))
            command = bench.dolerite.psql("-f", bench.file(f"each-{first}.sql", text))
            running.append((stack.enter_context(spawn(command, bench.rig.client_cpu)), command))
        return [line for psql, command in running for line in finish(psql, command).splitlines()]


def _create_with_a_row(index: int) -> str:
    return (
        f"CREATE DATABASE d{index};\n\\c d{index}\nCREATE TABLE one (n);\nINSERT INTO one VALUES ({index});\n"
    )


def _check_rows(bench: Bench, count: int) -> None:
    found = _for_each(bench, count, lambda index: f"\\c d{index}\nSELECT n = {index} FROM one;\n")
    if len(found) != count or set(found) != {"1"}:
        raise BenchError(f"{count} databases gave {len(found)} rows, of which {found.count('1')} are right")


def _start_ms(bench: Bench) -> float:
    starts = []
    for _ in range(bench.runs):
        with bench.dolerite.started():
            bench.dolerite.stop()
        starts.append(bench.dolerite.start_seconds * 1000)
    return statistics.median(starts)


def _many_databases(bench: Bench) -> None:
    server = bench.dolerite
    count = QUICK_DATABASES if bench.is_quick else DATABASES
    with server.holding(EMPTY):
        empty_ms = _start_ms(bench)
        with server.started():
            with usage.sampling(partial(usage.descriptors, server.process.pid)) as descriptors:
                began = time.monotonic()
                _for_each(bench, count, _create_with_a_row)
                say(f"many-databases: made {count:,} in {time.monotonic() - began:.1f} s")
                _check_rows(bench, count)
            memory = server.peak_bytes()
        with server.started():
            crash_ms = server.start_seconds * 1000
            _check_rows(bench, count)
            server.stop()
        full_ms = _start_ms(bench)
    limit_row(bench, MANY, f"Peak memory with {count:,} databases", memory, GIB, mebibytes)
    limit_row(bench, MANY, "Peak descriptors", max(descriptors), DESCRIPTOR_LIMIT, "{:,}".format)
    bench.report.row(MANY, "Start of an empty server", milliseconds(empty_ms), "", "")
    limit_row(bench, MANY, "Start with them, after a clean stop", full_ms, 3 * empty_ms + 1000, milliseconds)
    bench.report.row(MANY, "Start with them, after kill -9 (one run)", milliseconds(crash_ms), "", "")
    bench.report.record("many-databases", databases=count, empty_ms=empty_ms, after_kill_ms=crash_ms)


def _create_spread(server: Server) -> None:
    for name in SPREAD_NAMES:
        server.sql(f"CREATE DATABASE {name}")
        server.sql(users_schema(), name)


def _spread_inserts(bench: Bench) -> None:
    server = bench.dolerite
    plan = bench.plan(6, log_share=0.1)

    def insert_into(names: Sequence[str]) -> Run:
        assert bench.generator
        with server.running(Dataset("spread", _create_spread), early_checkpoints(plan, "64MiB")):
            result = measure(server, generator(bench.generator, "insert", server.port, CLIENTS, names), plan)
            counts = _for_each(
                bench, len(names), lambda at: f"\\c {names[at]}\nSELECT count(*) FROM users;\n"
            )
            if "0" in counts or sum(map(int, counts)) != result.transactions:
                raise BenchError(f"{result.transactions} inserts were acknowledged; the counts are {counts}")
        return result

    choices = {f"{CLIENTS} databases": SPREAD_NAMES, "1 database": SPREAD_NAMES[:1]}
    sides = {side: partial(insert_into, names) for side, names in choices.items()}
    runs = alternate(bench, "spread-inserts", sides, describe_run)
    spread, one = runs.values()
    label = f"Inserts into {CLIENTS} databases, against one"
    ratio_row(
        bench, RATIOS, label, median_rate(spread), median_rate(one), 0.8, checkpoint_caveat(spread + one)
    )
    costs_rows(bench, "spread-inserts", runs)


@dataclass(frozen=True)
class Copied:
    per_second: float
    cpu_us_per_row: float


def _copy(name: str, label: str, key: str, bench: Bench) -> None:
    ids = range(1, ROWS + 1)
    rows = bench.file("rows.txt", "".join(f"{n}\t{n * 40503 % 65536}\tuser{n}@example.com\n" for n in ids))
    totals = f"{ROWS}|{sum(n * 40503 % 65536 for n in ids)}|user{ROWS - 1}@example.com"

    def load(server: Server) -> Copied:
        with server.running(EMPTY):
            server.sql(f"CREATE TABLE copied (id INTEGER {key}, v INTEGER NOT NULL, email TEXT NOT NULL)")
            cpu_before = usage.cpu_seconds(server.process.pid)
            output = run(server.psql("-c\\timing on", f"-c\\copy copied FROM '{rows}'"), bench.rig.client_cpu)
            cpu = usage.cpu_seconds(server.process.pid) - cpu_before
            one_email = f"(SELECT email FROM copied WHERE id = {ROWS - 1})"
            server.expect(f"SELECT count(*), sum(v), {one_email} FROM copied", totals)
        (ms,) = re.findall(r"Time: ([\d.]+) ms", output)
        return Copied(ROWS / float(ms) * 1000, cpu / ROWS * 1e6)

    sides = {server.name: partial(load, server) for server in (bench.dolerite, bench.postgres)}
    runs = alternate(bench, name, sides, lambda one: f"{number(one.per_second)} rows/s")
    ours, theirs = (statistics.median(one.per_second for one in side) for side in runs.values())
    ratio_row(bench, RATIOS, f"COPY into a table {label}, against PostgreSQL", ours, theirs, 1)


def _hrana(bench: Bench) -> None:
    server = bench.dolerite
    plan = bench.plan(4, log_share=0.05)

    def read(workload: str, port: int) -> Run:
        assert bench.generator
        return measure(server, generator(bench.generator, workload, port, CLIENTS, [DATABASE]), plan)

    with server.running(STANDARD):
        sides = {
            "Hrana": partial(read, "hrana-point", server.http_port),
            "PostgreSQL protocol": partial(read, "point", server.port),
        }
        runs = alternate(bench, "hrana", sides, describe_run)
    hrana, postgres = map(median_rate, runs.values())
    ratio_row(bench, RATIOS, "Point reads over Hrana, against the PostgreSQL protocol", hrana, postgres, 0.4)
    costs_rows(bench, "hrana", runs)


WORKLOADS: dict[str, Workload] = {
    "many-databases": _many_databases,
    "spread-inserts": _spread_inserts,
    "copy": partial(_copy, "copy", "with a primary key", "PRIMARY KEY"),
    "copy-no-key": partial(_copy, "copy-no-key", "with no key", "NOT NULL"),
    "hrana": _hrana,
}
