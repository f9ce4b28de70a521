"""Limits on CPU time or memory, in cgroups that are made under the benchmark's own and removed again."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .process import BenchError, Command

PERIOD_US = 20_000
"""Short, so that a process that has used its quota does not stand still for long."""


class NoCgroupError(BenchError):
    """This system or this user cannot make one."""


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    is_v2: bool

    def add(self, pid: int) -> None:
        """Moves a process here with all its threads."""
        (self.folder / "cgroup.procs").write_text(str(pid))

    def around(self, command: Command) -> Command:
        """Starts `command` in here. Memory is charged to the cgroup in which it was first touched."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.folder / "cgroup.procs", *command]

    def limit_cpu(self, share: float) -> None:
        quota = round(share * PERIOD_US)
        if self.is_v2:
            (self.folder / "cpu.max").write_text(f"{quota} {PERIOD_US}")
        else:
            (self.folder / "cpu.cfs_period_us").write_text(str(PERIOD_US))
            (self.folder / "cpu.cfs_quota_us").write_text(str(quota))

    def limit_memory(self, size: int) -> None:
        """The kernel's cache of the files that it reads counts too."""
        (self.folder / ("memory.max" if self.is_v2 else "memory.limit_in_bytes")).write_text(str(size))


@contextmanager
def cgroups(controller: str, count: int) -> Iterator[list[Cgroup]]:
    """Their processes must have ended when the block does."""
    own = _own(controller)
    with ExitStack() as stack:
        try:
            if own.is_v2:
                _delegate(own, controller, stack)
            made = [_make(own, str(number), stack) for number in range(count)]
        except OSError as error:
            raise NoCgroupError(f"no cgroup can be made in {own.folder}: {error.strerror}") from error
        yield made


def _make(parent: Cgroup, name: str, stack: ExitStack) -> Cgroup:
    folder = parent.folder / f"dolerite-bench-{os.getpid()}-{name}"
    folder.mkdir()
    stack.callback(folder.rmdir)
    return Cgroup(folder, parent.is_v2)


def _delegate(own: Cgroup, controller: str, stack: ExitStack) -> None:
    """Version 2 lets a cgroup limit its children only while it has no process of its own."""
    control = own.folder / "cgroup.subtree_control"
    if controller in control.read_text().split():
        return
    if (own.folder / "cgroup.procs").read_text().split() != [str(os.getpid())]:
        raise NoCgroupError(f"the benchmark shares the cgroup {own.folder} with other processes")
    _make(own, "self", stack).add(os.getpid())
    stack.callback(own.add, os.getpid())
    control.write_text(f"+{controller}")
    stack.callback(control.write_text, f"-{controller}")


def _own(controller: str) -> Cgroup:
    """A controller is in a hierarchy of version 1, or else in the one of version 2, which names none."""
    paths: dict[str, Path] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        paths |= dict.fromkeys(names.split(","), Path(path))
    is_v2 = controller not in paths
    own = paths.get("" if is_v2 else controller)
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, root, place, *_, kind, _, options = line.split(" ")
        is_right = kind == "cgroup2" if is_v2 else kind == "cgroup" and controller in options.split(",")
        if is_right and own and own.is_relative_to(root):
            return Cgroup(place / own.relative_to(root), is_v2)
    raise NoCgroupError(f"no cgroup hierarchy with the {controller} controller is mounted")
