"""GET and SET by valkey-benchmark, against Valkey."""

import csv
import os
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .. import tools, usage
from ..bench import Bench, Workload
from ..charts import Chart
from ..compare import alternate, early_checkpoints, early_checkpoints_note, ratio_row
from ..datasets import EMPTY
from ..process import STEP_SECONDS, BenchError, Command, run, spawn, tail
from ..report import Table, mebibytes, number
from ..servers import HOST

CLIENTS = 64
KEYS = 100_000
VALUE_BYTES = 100
SECONDS = 4
CHECKPOINT_LOG_SIZE = "4MiB"
KEY = "key:__rand_int__"
# The benchmark's own SET writes one value over and over, which here changes no page and so needs no sync.
VALUE = "__rand_int__".ljust(VALUE_BYTES, "x")
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")

RATIOS = Table(
    f"The cache: one server core, {CLIENTS} clients",
    ("Workload", "Dolerite, per second", "Valkey, per second", "Ratio", "Target", "Met"),
    f"""\
`valkey-benchmark -c {CLIENTS} -r {KEYS}` on {KEYS:,} keys with values of {VALUE_BYTES} bytes, all of which
exist. A pipeline is `-P 16`. Each SET writes a new value, and both servers sync it before they answer: Valkey
has `appendfsync always`. Where the client is the limit, commands per second of the server's CPU time say
what a core could do.
{early_checkpoints_note(CHECKPOINT_LOG_SIZE)}""",
)
COSTS = Table(
    "The cache: latency, CPU and memory",
    (
        "Workload",
        "Side",
        "Slowest to fastest run, per second",
        "p99, ms",
        "CPU per command, µs",
        "Peak memory",
        "Server busy",
    ),
    "Medians of the runs; memory (`VmHWM`) is the most in any run. Below 100% a server waits for the disk\n"
    "or for the client.",
    is_detail=True,
)
CHART = Chart(
    "key-value", "Key-value over the wire", f"Commands per second on one server core, {CLIENTS} clients."
)


@dataclass(frozen=True)
class Case:
    name: str
    command: tuple[str, ...]
    pipeline: int
    target: float


CASES = (
    Case("get", ("GET", KEY), pipeline=1, target=1),
    Case("get-pipelined", ("GET", KEY), pipeline=16, target=1.2),
    Case("set", ("SET", KEY, VALUE), pipeline=1, target=0.8),
    Case("set-pipelined", ("SET", KEY, VALUE), pipeline=16, target=0.4),
)


@dataclass(frozen=True)
class Running:
    pid: int
    port: int


@dataclass(frozen=True)
class Run:
    per_second: float
    p99_ms: float
    server_busy: float
    peak_bytes: int


@contextmanager
def _dolerite(bench: Bench, flags: tuple[str, ...]) -> Iterator[Running]:
    with bench.dolerite.running(EMPTY, flags):
        yield Running(bench.dolerite.process.pid, bench.dolerite.redis_port)


@contextmanager
def _valkey(bench: Bench, programs: Path, flags: tuple[str, ...]) -> Iterator[Running]:
    # A child that rewrites Valkey's log can outlive it, and keep the last folder from being removed.
    data, log = Path(tempfile.mkdtemp(dir=bench.rig.scratch)), bench.rig.scratch / "Valkey.log"
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    place: Command = ["--bind", HOST, "--port", port, "--dir", data]
    command: Command = [programs / "valkey-server", *place, "--save", "", *flags]
    try:
        with log.open("w") as output, spawn(command, bench.rig.server_cpu, output) as process:
            began = time.monotonic()
            while "Ready to accept connections" not in log.read_text():
                if process.poll() is not None or time.monotonic() - began > STEP_SECONDS:
                    raise BenchError(f"Valkey did not start:\n{tail(log.read_text())}")
                time.sleep(0.01)
            yield Running(process.pid, port)
    finally:
        shutil.rmtree(data, ignore_errors=True)


def _measure(bench: Bench, programs: Path, case: Case, server: Running, seconds: int) -> Run:
    def client(program: str, *arguments: str | int) -> str:
        address: Command = ["-h", HOST, "-p", server.port]
        return run([programs / f"valkey-{program}", *address, *arguments], bench.rig.client_cpu)

    def load(pipeline: int, *arguments: str | int) -> list[str]:
        """The benchmark stops with a failure at the first error that it is sent."""
        output = client("benchmark", "--csv", "-c", CLIENTS, "-r", KEYS, "-P", pipeline, *arguments)
        return next(csv.reader(output.splitlines()[-1:]))

    load(10, "--sequential", "-n", KEYS, "SET", KEY, "x" * VALUE_BYTES)
    os.sync()
    load(16, "-n", 4 * KEYS if case.command[0] == "GET" else KEYS // 10, *case.command)
    used, began = usage.cpu_seconds(server.pid), time.monotonic()
    _, per_second, *_, p99_ms, _ = load(case.pipeline, "--duration", seconds, *case.command)
    busy = (usage.cpu_seconds(server.pid) - used) / (time.monotonic() - began)
    found = client("cli", "DBSIZE").strip(), client("cli", "STRLEN", f"key:{KEYS - 1:012}").strip()
    if found != (str(KEYS), str(VALUE_BYTES)):
        raise BenchError(f"there are {found[0]} keys, and the last has {found[1]} bytes")
    return Run(float(per_second), float(p99_ms), busy, usage.status_bytes(server.pid, "VmHWM"))


def _compare(case: Case, bench: Bench) -> None:
    programs, plan = tools.find_valkey(bench.valkey), bench.plan(SECONDS, log_share=0, quick_seconds=1)
    bench.report.conditions["Valkey"] = tools.version(programs / "valkey-server").split(" sha=")[0]
    is_write = case.command[0] == "SET"
    flags = early_checkpoints(plan, CHECKPOINT_LOG_SIZE) if is_write else ()

    def on_dolerite() -> Run:
        with _dolerite(bench, flags) as server:
            return _measure(bench, programs, case, server, plan.seconds)

    def on_valkey() -> Run:
        with _valkey(bench, programs, DURABLE if is_write else ()) as server:
            return _measure(bench, programs, case, server, plan.seconds)

    def describe(one: Run) -> str:
        return f"{number(one.per_second)}/s, p99 {number(one.p99_ms)} ms, server {one.server_busy:.0%} busy"

    outcomes = alternate(bench, case.name, {"Dolerite": on_dolerite, "Valkey": on_valkey}, describe)
    ours, theirs = (_median(runs, lambda one: one.per_second) for runs in outcomes.values())
    ratio_row(bench, RATIOS, case.name, ours, theirs, case.target)
    if not is_write:
        ours, theirs = (
            _median(runs, lambda one: one.per_second / one.server_busy) for runs in outcomes.values()
        )
        ratio_row(bench, RATIOS, f"{case.name}, per CPU-second", ours, theirs, case.target)
    for side, runs in outcomes.items():
        bench.report.plot(CHART, case.name, side, "", _median(runs, lambda one: one.per_second))
        rates = [one.per_second for one in runs]
        bench.report.row(
            COSTS,
            case.name,
            side,
            f"{number(min(rates))} to {number(max(rates))}",
            number(_median(runs, lambda one: one.p99_ms)),
            number(_median(runs, lambda one: one.server_busy / one.per_second * 1e6)),
            mebibytes(max(one.peak_bytes for one in runs)),
            f"{_median(runs, lambda one: one.server_busy):.0%}",
        )


def _median(runs: list[Run], figure: Callable[[Run], float]) -> float:
    return statistics.median(map(figure, runs))


WORKLOADS: dict[str, Workload] = {case.name: partial(_compare, case) for case in CASES}
