"""What the PostgreSQL port's parser and types cost, against the release that had neither."""

import statistics
from dataclasses import dataclass
from functools import partial

from .. import tools
from ..bench import Bench, Workload
from ..compare import LIMITS_COLUMNS, alternate, costs_rows, describe_run, limit_row
from ..datasets import STANDARD
from ..load import Run, measure, pgbench
from ..report import Table
from ..servers import Dolerite
from .damage import first_release
from .engine import CLIENTS, READ_SECONDS

TARGETS = Table(
    "Translation",
    LIMITS_COLUMNS,
    f"""\
The server's CPU time for each statement, as a multiple of that of {tools.UNCHECKED_RELEASE}.
A statement that was never seen has a random number in a name, so no cache has it. `orders` has 100,000 rows,
a minute apart, with a decimal, a boolean and an indexed timestamptz.""",
)

ORDERS = """
CREATE TABLE orders (id INTEGER PRIMARY KEY, total numeric(10,2), paid boolean, at timestamptz);
INSERT INTO orders SELECT id, v / 100.0, k % 2, datetime(1767225600 + 60 * id, 'unixepoch')
  FROM t WHERE id <= 100000;
CREATE INDEX orders_at ON orders (at)"""


@dataclass(frozen=True)
class Case:
    protocol: str
    sql: str
    limit: float


CASES = {
    "cached-point": Case("prepared", "SELECT v FROM t WHERE id = :id", 1),
    "cached-simple": Case("simple", "SELECT v FROM t WHERE id = :id", 1),
    "cached-typed-point": Case("prepared", "SELECT * FROM orders WHERE id = :id", 1),
    "cached-typed-update": Case("prepared", "UPDATE orders SET total = total + 0.01 WHERE id = :id", 1),
    "cached-latest": Case("prepared", "SELECT id FROM orders ORDER BY at DESC LIMIT 10", 1),
    "unseen-point": Case("simple", "SELECT v AS c:name FROM t WHERE id = :id", 2),
    "unseen-join": Case(
        "simple",
        "SELECT o.*, t.v + 1 AS c:name FROM orders o JOIN t ON t.id = o.id"
        " WHERE o.id = :id AND (o.paid OR o.total > 10.5) AND o.at > '2026-01-01 00:00:00'",
        2,
    ),
    "unseen-update": Case(
        "simple", "UPDATE orders AS o:name SET paid = true, total = 19.99 WHERE id = :id", 2
    ),
}


def _compare(name: str, bench: Bench) -> None:
    case = CASES[name]
    script = bench.rig.scratch / f"{name}.sql"
    script.write_text(f"\\set id random(1, 100000)\n\\set name random(1, 1000000000)\n{case.sql};\n")

    def run(server: Dolerite) -> Run:
        with server.running(STANDARD):
            server.sql(ORDERS)
            client = pgbench(server, script, CLIENTS, f"--protocol={case.protocol}")
            return measure(server, client, bench.plan(READ_SECONDS, 0.1), 1)

    sides = {tools.UNCHECKED_RELEASE: partial(run, first_release(bench)), "now": partial(run, bench.dolerite)}
    runs = alternate(bench, name, sides, describe_run)
    before, now = (statistics.median(one.cpu_us_per_operation for one in side) for side in runs.values())
    label = f"{name}: {now:.1f} µs, against {before:.1f}"
    limit_row(bench, TARGETS, label, now / before, case.limit, "{:.2f}x".format)
    costs_rows(bench, name, runs)


WORKLOADS: dict[str, Workload] = {name: partial(_compare, name) for name in CASES}
