"""The states that several suites start from, and what they must hold after a run."""

from functools import cache

from .servers import Dataset, Server
from .tools import WORKLOADS

ROWS = 1_000_000

EMPTY = Dataset("empty", lambda _: None)
STANDARD = Dataset("standard", lambda server: server.script(WORKLOADS / "schema.sql"))


def check_standard(server: Server, inserts: int = 0, updates: int = 0) -> None:
    """Every acknowledged write is there, and nothing else."""
    server.expect("SELECT count(*), sum(v) FROM t", f"{ROWS}|{_first_sum() + updates}")
    server.expect("SELECT count(*) FROM users", inserts)


@cache
def _first_sum() -> int:
    return sum(x * 40503 % 65536 for x in range(1, ROWS + 1))
