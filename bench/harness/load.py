"""One timed run of a client against a server.

The client reports once a second. Its first seconds warm up, and in one extra second at the end memory is
read; throughput, latency and CPU time all come from the window between, when every connection is open.
"""

import math
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from . import usage
from .process import BenchError, Command, Process, deadline, quote, spawn, tail
from .servers import HOST, Dolerite, Measured, Nothing, Server

PROGRESS = re.compile(r"progress: ([\d.]+) s, ([\d.]+) tps")
GRACE_SECONDS = 60
"""How long past its time a client may wait for its last replies."""


@dataclass(frozen=True)
class Plan:
    warm_up: int
    seconds: int
    log_share: float
    """The share of transactions whose latency is logged. Logging all would slow a busy client."""

    @property
    def total_seconds(self) -> int:
        return self.warm_up + self.seconds + 1


@dataclass(frozen=True)
class Second:
    """What was true when the client reported."""

    ended_at: float
    per_second: float
    seen_at: float
    server_cpu: float
    client_cpu: float


@dataclass
class Run:
    """Operations are transactions, unless a workload has several to a transaction."""

    per_second: float
    p99_ms: float
    max_ms: float
    latency_samples: int
    cpu_us_per_operation: float
    server_busy: float
    client_busy: float
    peak_bytes: int
    each_second: list[float]
    transactions: int
    """All that were acknowledged, also outside the window."""
    retried: int
    retries: int
    logged_by_client: dict[int, int]
    anonymous_bytes: int | None = None
    checkpoints: int | None = None


@dataclass
class _Trace:
    output: str = ""
    seconds: list[Second] = field(default_factory=list)
    peak_bytes: int = 0


def pgbench(server: Server | Nothing, script: Path, clients: int, *options: str) -> Command:
    program = server.rig.program("pgbench")
    fixed = ["-n", "-M", "prepared", "--progress=1", "--progress-timestamp", "--exit-on-abort"]
    return [program, *fixed, "-c", clients, "-f", script, *options, server.url()]


def generator(program: Path, workload: str, port: int, clients: int, databases: Sequence[str]) -> Command:
    """The client in bench/load, with one server."""
    return generator_for(program, workload, clients, [target(port, name) for name in databases])


def generator_for(program: Path, workload: str, clients: int, targets: Sequence[str]) -> Command:
    return [program, "run", f"--clients={clients}", workload, *targets]


def target(port: int, database: str) -> str:
    """Where one of the generator's connections goes."""
    return f"{HOST}:{port}/{database}"


def measure(
    server: Measured,
    client: Command,
    plan: Plan,
    operations_each: int = 1,
    on_second: Callable[[Second], object] = lambda _: None,
    retrying_clients: int = 0,
) -> Run:
    """Runs pgbench, or a client with the same options and output.

    A failed transaction is an error. The exception: when time is up, pgbench counts as failed the one
    that each of `retrying_clients` may be about to retry.
    """
    prefix = server.rig.scratch / "latency"
    logging = ["--log", f"--log-prefix={prefix}", f"--sampling-rate={plan.log_share}"]
    command = [*client, f"--time={plan.total_seconds}", *logging]
    with ExitStack() as stack:
        if isinstance(server, Dolerite):
            anonymous = stack.enter_context(usage.sampling(server.anonymous_bytes))
            manifests = stack.enter_context(usage.sampling(server.manifest_version))
        process = stack.enter_context(spawn(command, server.rig.client_cpu))
        stack.enter_context(deadline(process, plan.total_seconds + GRACE_SECONDS))
        trace = _follow(process, server, plan, on_second)
        if process.wait() != 0 or count_in(trace.output, "number of failed transactions") > retrying_clients:
            raise BenchError(f"{quote(command)} failed (status {process.returncode}):\n{tail(trace.output)}")
    run = _summarize(trace, plan, prefix.with_suffix(f".{process.pid}"), operations_each)
    if isinstance(server, Dolerite):
        run.anonymous_bytes = max(anonymous)
        run.checkpoints = (len(set(manifests)) - 1) // 2
    return run


def _follow(process: Process, server: Measured, plan: Plan, on_second: Callable[[Second], object]) -> _Trace:
    assert process.stdout
    trace = _Trace()
    began = time.time()
    for line in process.stdout:
        trace.output += line
        if trace.peak_bytes or not (progress := PROGRESS.match(line)):
            continue
        used = server.cpu_seconds(), usage.cpu_seconds(process.pid)
        second = Second(float(progress[1]), float(progress[2]), time.monotonic(), *used)
        trace.seconds.append(second)
        on_second(second)
        # By the clock, since a stalled client leaves reports out.
        if second.ended_at - began > plan.warm_up + plan.seconds - 0.5:
            trace.peak_bytes = server.peak_bytes()
        elif second.ended_at - began < plan.warm_up + 0.5:
            trace.seconds = [second]
    return trace


def _summarize(trace: _Trace, plan: Plan, log: Path, operations_each: int) -> Run:
    if len(trace.seconds) < 2 or not trace.peak_bytes:
        raise BenchError(f"the client stalled, and did not report through the run:\n{tail(trace.output)}")
    first, *window = trace.seconds
    last = window[-1]
    lengths = [second.ended_at - before.ended_at for before, second in pairwise(trace.seconds)]
    rates = [second.per_second * operations_each for second in window]
    per_second = statistics.fmean(rates, lengths)
    latencies, by_client = _read_log(log, first.ended_at, last.ended_at)
    if not latencies or not per_second:
        raise BenchError(f"too few transactions ended in {plan.seconds} s:\n{tail(trace.output)}")
    elapsed = last.seen_at - first.seen_at
    server_busy = (last.server_cpu - first.server_cpu) / elapsed
    return Run(
        per_second=per_second,
        p99_ms=percentile(latencies, 0.99),
        max_ms=max(latencies),
        latency_samples=len(latencies),
        cpu_us_per_operation=server_busy / per_second * 1e6,
        server_busy=server_busy,
        client_busy=(last.client_cpu - first.client_cpu) / elapsed,
        peak_bytes=trace.peak_bytes,
        each_second=rates,
        transactions=count_in(trace.output, "number of transactions actually processed"),
        retried=count_in(trace.output, "number of transactions retried"),
        retries=count_in(trace.output, "total number of retries"),
        logged_by_client=by_client,
    )


def _read_log(log: Path, start: float, end: float) -> tuple[list[float], dict[int, int]]:
    """The latencies, in ms, of the logged transactions that ended in the window; and how many were whose."""
    latencies: list[float] = []
    by_client: Counter[int] = Counter()
    with log.open() as lines:
        for line in lines:
            client, _, microseconds, _, epoch, epoch_microseconds, *_ = line.split()
            if microseconds != "failed" and start <= int(epoch) + int(epoch_microseconds) / 1e6 <= end:
                latencies.append(int(microseconds) / 1000)
                by_client[int(client)] += 1
    log.unlink()
    return latencies, dict(by_client)


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(len(values) * share) - 1]


def count_in(output: str, label: str) -> int:
    found = re.search(rf"^{label}: (\d+)", output, re.MULTILINE)
    return int(found[1]) if found else 0
