"""psql's `\\d` on a large schema."""

import statistics
import time

from ..bench import Bench, Workload
from ..compare import LIMITS_COLUMNS, limit_row
from ..datasets import EMPTY
from ..process import BenchError, run
from ..report import Table, milliseconds

TABLES = 5_000
LIMIT_MS = 100

CATALOG = Table(
    "The catalog",
    LIMITS_COLUMNS,
    f"""\
The database has {TABLES:,} tables, each with six columns and four constraints. A time is that of a whole run
of psql, less that of one which only connects. The first call after a start includes reading the schema.""",
)


def _definition(number: int) -> str:
    return (
        f"CREATE TABLE t{number} (id INTEGER PRIMARY KEY, parent INTEGER REFERENCES t{number // 2} (id), "
        "name TEXT NOT NULL UNIQUE, pages INTEGER CHECK (pages > 0), created TIMESTAMP, note TEXT);\n"
    )


def _time_ms(bench: Bench, command: str, expected: str) -> float:
    began = time.monotonic()
    output = run(bench.dolerite.psql("-c", command), bench.rig.client_cpu)
    elapsed = time.monotonic() - began
    if expected not in output:
        raise BenchError(f"{command} did not show {expected}")
    return elapsed * 1000


def _describe(bench: Bench) -> None:
    server = bench.dolerite
    last = f"t{TABLES - 1}"
    with server.holding(EMPTY):
        with server.started():
            definitions = "".join(map(_definition, range(TABLES)))
            server.script(bench.file("tables.sql", f"BEGIN;\n{definitions}COMMIT;\n"))
            server.stop()
        for label, command, expected in [("`\\d`", "\\d", last), ("`\\d name`", f"\\d {last}", "created")]:
            firsts, laters = [], []
            for _ in range(bench.runs):
                with server.started():
                    connecting = min(_time_ms(bench, "\\echo connected", "connected") for _ in range(3))
                    firsts.append(_time_ms(bench, command, expected) - connecting)
                    laters.append(_time_ms(bench, command, expected) - connecting)
                    server.stop()
            limit_row(bench, CATALOG, label, statistics.median(laters), LIMIT_MS, milliseconds)
            first = statistics.median(firsts)
            limit_row(bench, CATALOG, f"{label}, the first after a start", first, LIMIT_MS, milliseconds)


WORKLOADS: dict[str, Workload] = {"describe": _describe}
