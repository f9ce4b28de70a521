"""What processes use, read from /proc."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30
SAMPLE_SECONDS = 0.05


def cpu_seconds(root: int) -> float:
    """User and system time of a process and all its descendants, living or reaped."""
    ticks = 0
    for pid in _tree(root):
        with suppress(FileNotFoundError, ProcessLookupError):
            after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, after_name[11:15]))  # utime, stime, cutime, cstime
    return ticks / os.sysconf("SC_CLK_TCK")


def status_bytes(pid: int, field: str) -> int:
    """A size in /proc/PID/status, such as RssAnon."""
    return _size(Path(f"/proc/{pid}/status"), field)


def proportional_bytes(root: int) -> int:
    """The memory of a process tree, with shared pages counted once. It is slow: keep it out of timed work."""
    total = 0
    for pid in _tree(root):
        with suppress(FileNotFoundError, ProcessLookupError):
            total += _size(Path(f"/proc/{pid}/smaps_rollup"), "Pss")
    return total


def cpus_by_core() -> list[int]:
    """The CPUs that this process may use. Every physical core comes once before any comes again."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        cores.setdefault(siblings, []).append(cpu)
    return [cpu for _, cpu in sorted(turn for cpus in cores.values() for turn in enumerate(cpus))]


def descriptors(pid: int) -> int:
    return sum(1 for _ in Path(f"/proc/{pid}/fd").iterdir())


@contextmanager
def sampling(read: Callable[[], int]) -> Iterator[list[int]]:
    """A list that gets a reading at the start of the block, one every SAMPLE_SECONDS, and one at its end."""
    readings = [read()]
    is_over = threading.Event()

    def sample() -> None:
        # The last reading reports a process that has died.
        with suppress(FileNotFoundError, ProcessLookupError):
            while not is_over.wait(SAMPLE_SECONDS):
                readings.append(read())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield readings
    finally:
        is_over.set()
        sampler.join()
    readings.append(read())


def _tree(pid: int) -> Iterator[int]:
    yield pid
    with suppress(FileNotFoundError, ProcessLookupError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            yield from _tree(int(child))


def _size(path: Path, field: str) -> int:
    for line in path.read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * 1024
    raise ProcessLookupError(f"{path} has no {field}: the process has ended")
