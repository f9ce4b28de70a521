"""The states that several suites start from, and what they must hold after a run."""

import re
from functools import cache

from .servers import Dataset, Server
from .tools import WORKLOADS

ROWS = 1_000_000

EMPTY = Dataset("empty", lambda _: None)
STANDARD = Dataset("standard", lambda server: server.script(WORKLOADS / "schema.sql"))


def resized(name: str, rows: int) -> str:
    """A script of workloads/, for a table of `rows` rows. Its bounds are all within a thousand of ROWS."""

    def move(found: re.Match[str]) -> str:
        return str(int(found[0]) - ROWS + rows) if abs(int(found[0]) - ROWS) <= 1000 else found[0]

    return re.sub(r"\d+", move, (WORKLOADS / name).read_text())


def users_schema() -> str:
    return " ".join(line for line in (WORKLOADS / "schema.sql").read_text().splitlines() if " users " in line)


def check_standard(server: Server, inserts: int = 0, updates: int = 0, rows: int = ROWS) -> None:
    """Every acknowledged write is there, and nothing else."""
    server.expect("SELECT count(*), sum(v) FROM t", f"{rows}|{_first_sum(rows) + updates}")
    server.expect("SELECT count(*) FROM users", inserts)


@cache
def _first_sum(rows: int) -> int:
    return sum(x * 40503 % 65536 for x in range(1, rows + 1))
