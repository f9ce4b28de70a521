"""One timed run of the program in bench/in-process."""

import json
from dataclasses import dataclass

from .bench import Bench
from .load import Plan
from .process import Command, Cpus, run


@dataclass(frozen=True)
class Race:
    each_thread: list[float]
    """Operations per second."""
    operations: int
    """All of them, also outside the measured time."""

    @property
    def per_second(self) -> float:
        return sum(self.each_thread)


def command(bench: Bench, plan: Plan, experiment: Command) -> Command:
    assert bench.in_process
    return [bench.in_process, f"--warm-up={plan.warm_up}", f"--time={plan.seconds}", *experiment]


def race(command: Command, cpus: Cpus) -> Race:
    return Race(**json.loads(run(command, cpus).splitlines()[-1]))
