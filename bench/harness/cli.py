"""The command line, and the loop over the chosen workloads."""

import argparse
import os
import platform
import re
import resource
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from . import charts, tools
from .bench import Bench, Workload
from .process import BenchError, run, say
from .report import Report
from .servers import Dolerite, Postgres, Rig
from .suites import NEED_GENERATOR, NEED_GO_YCSB, NEED_IN_PROCESS, SUITES
from .usage import GIB, cpus_by_core

DEFAULT_SUITES = [name for name in SUITES if name != "soak"]
INTERRUPTED = 130


def main() -> int:
    options = _parser().parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt)
    try:
        if options.draw:
            _draw(options.draw, options.charts)
            return 0
        return _run(options, _choose(options))
    except (BenchError, OSError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    suites = "\n".join(f"  {name:<14}{', '.join(workloads)}" for name, workloads in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Measures Dolerite beside PostgreSQL, and prints Markdown tables. See bench/README.md.",
        epilog=f"suites and their workloads:\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(DEFAULT_SUITES)}")
    add("--only", action="append", default=[], metavar="WORKLOAD", help="repeat it, or use commas, for more")
    add("--quick", action="store_true", help="one short run on less data: a check, not a result")
    add("--seconds", type=_positive, metavar="N", help="the measured time of each timed run")
    add("--runs", type=_positive, metavar="N", help="runs of each side (default: 3)")
    add("--binary", type=_path, metavar="PATH", help="measure this dolerite instead of building one")
    add("--generator", type=_path, metavar="PATH", help="use this dolerite-load instead of building one")
    add("--in-process", type=_path, metavar="PATH", help="the same for dolerite-in-process")
    add(
        "--go-ycsb", type=_path, metavar="DIR", help="a checkout with bin/go-ycsb (default: built in target/)"
    )
    add("--valkey", type=_path, metavar="DIR", help="Valkey 9 (default: installed into target/)")
    add("--postgres", type=_path, metavar="DIR", help="PostgreSQL 18 (default: installed into target/)")
    add("--server-cpu", type=int, default=0, metavar="N", help="default: 0")
    add("--client-cpu", type=int, default=1, metavar="N", help="default: 1")
    add("--scratch", type=_path, default="/var/tmp", metavar="DIR", help="for data (default: %(default)s)")
    results = tools.TARGET / "bench" / "results.json"
    add("--json", type=Path, default=results, metavar="FILE", help="default: target/bench/results.json")
    add("--charts", type=Path, default=results.parent, metavar="DIR", help="default: target/bench")
    add("--draw", type=_path, nargs="+", metavar="FILE", help="only draw the charts of these JSON results")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the cleaning short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _choose(options: argparse.Namespace) -> dict[str, Workload]:
    only = [name.strip() for names in options.only for name in names.split(",")]
    offered: dict[str, Workload] = {}
    for suite in options.suites or (SUITES if only else DEFAULT_SUITES):
        if suite not in SUITES:
            raise BenchError(f"there is no suite {suite!r}; choose from {', '.join(SUITES)}")
        offered |= SUITES[suite]
    for name in only:
        if name not in offered:
            raise BenchError(f"there is no workload {name!r} here; choose from {', '.join(offered)}")
    return {name: offered[name] for name in only or offered}


def _draw(results: Sequence[Path], folder: Path) -> None:
    for path in charts.draw(results, folder):
        say(f"Drew {path}")


def _programs(options: argparse.Namespace, chosen: Collection[str]) -> list[Path | None]:
    """The generator, the in-process program and go-ycsb, of which only the needed ones are built."""

    def find(given: Path | None, users: set[str], make: Callable[[], Path]) -> Path | None:
        return given or (None if users.isdisjoint(chosen) else make())

    return [
        find(options.generator, NEED_GENERATOR, partial(tools.build, "dolerite-load")),
        find(options.in_process, NEED_IN_PROCESS, partial(tools.build, "dolerite-in-process")),
        find(options.go_ycsb, NEED_GO_YCSB, tools.find_go_ycsb),
    ]


def _run(options: argparse.Namespace, workloads: dict[str, Workload]) -> int:
    allowed = cpus_by_core()
    if not {options.server_cpu, options.client_cpu} <= set(allowed):
        raise BenchError(f"choose --server-cpu and --client-cpu from {sorted(allowed)}")
    options.json.parent.mkdir(parents=True, exist_ok=True)
    binary = options.binary or tools.build("dolerite")
    generator, in_process, go_ycsb = _programs(options, workloads)
    # A thousand clients need more descriptors than the usual soft limit.
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    runs = options.runs or (1 if options.quick else 3)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="dolerite-bench-", dir=options.scratch) as scratch:
        postgres = tools.find_postgres(options.postgres, Path(scratch))
        os.sched_setaffinity(0, {options.client_cpu})
        rig = Rig(postgres, Path(scratch), options.server_cpu, options.client_cpu)
        report = Report(_conditions(rig, binary, runs))
        if options.quick:
            # The charts show this line.
            report.conditions["Machine"] += ". A quick run: its figures are not results"
        # A copy, so that a build during the benchmark cannot change what is measured.
        dolerite = Dolerite(rig, Path(shutil.copy(binary, rig.scratch / "dolerite-binary")))
        bench = Bench(
            rig,
            dolerite,
            report,
            runs,
            options.quick,
            options.seconds,
            generator,
            in_process,
            go_ycsb,
            options.valkey,
            allowed,
        )
        try:
            for name, workload in workloads.items():
                try:
                    workload(bench)
                except BenchError as error:
                    say(f"FAILED {name}: {error}")
                    report.failures[name] = str(error)
        finally:
            report.save(options.json)
            print(report.markdown(), flush=True)
            _draw([options.json], options.charts)
    say(f"\nTook {time.monotonic() - began:.0f} s. Every run is in {options.json}.")
    return 1 if report.failures else 0


def _conditions(rig: Rig, binary: Path, runs: int) -> dict[str, str]:
    file_system = run(["findmnt", "-no", "FSTYPE", "--target", rig.scratch], rig.client_cpu).split()[-1]
    if file_system in ("tmpfs", "ramfs"):
        raise BenchError(f"{rig.scratch.parent} is in memory, where a sync is free; give --scratch on a disk")
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    processor = f"{os.cpu_count()} CPUs ({models[0] if models else platform.machine()})"
    settings = [f"{name} set" for name in os.environ if name.startswith("DOLERITE_")]
    return {
        "Command": f"`{shlex.join(['bench/run', *sys.argv[1:]])}`, on {time.strftime('%Y-%m-%d')}",
        "Machine": f"{processor}, {memory:.0f} GiB, Linux {platform.release()}, {file_system}",
        "Dolerite": ", ".join([tools.version(binary), "--threads 1", *settings]),
        "PostgreSQL": ", ".join([tools.version(rig.program("postgres")), *Postgres.SETTINGS]),
        "Method": f"server on CPU {rig.server_cpu}, client on CPU {rig.client_cpu}, over loopback; "
        f"runs of each side, in turn: {runs}",
    }
