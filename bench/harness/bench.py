"""What a workload is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .load import Plan
from .report import Report
from .servers import Dolerite, Postgres, Rig


@dataclass
class Bench:
    rig: Rig
    dolerite: Dolerite
    report: Report
    runs: int
    is_quick: bool
    chosen_seconds: int | None
    generator: Path | None
    """The program in bench/load, if a chosen workload needs it."""
    in_process: Path | None
    """The one in bench/in-process, likewise."""
    go_ycsb: Path | None
    valkey: Path | None
    """The folder that holds Valkey's bin/, if the command line gives one."""
    cpus: list[int]
    """All that the benchmark may use, with one of each physical core first."""

    @cached_property
    def postgres(self) -> Postgres:
        return Postgres(self.rig)

    def plan(self, seconds: int, log_share: float, quick_seconds: int = 2) -> Plan:
        """A run that measures for `seconds`, unless the command line says otherwise."""
        usual = quick_seconds if self.is_quick else seconds
        return Plan(1 if self.is_quick else 2, self.chosen_seconds or usual, log_share)

    def file(self, name: str, text: str) -> Path:
        path = self.rig.scratch / name
        path.write_text(text)
        return path


Workload = Callable[[Bench], None]
