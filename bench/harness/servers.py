"""Dolerite and PostgreSQL behind one interface.

A server runs only inside a `running` block, so the side that is not being measured is stopped.
"""

import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from . import usage
from .process import STEP_SECONDS, BenchError, Command, Cpus, Process, run, spawn, tail

HOST = "127.0.0.1"
USER = "bench"
DATABASE = "app"


@dataclass(frozen=True)
class Rig:
    """Where things are, and where they run."""

    postgres: Path
    scratch: Path
    server_cpu: Cpus
    client_cpu: Cpus

    def program(self, name: str) -> Path:
        return self.postgres / "bin" / name


@dataclass(frozen=True)
class Dataset:
    """A state that is made once for each server, and copied for each run."""

    name: str
    load: Callable[["Server"], object]


class Measured(Protocol):
    """What a timed run watches: a server, or several."""

    @property
    def rig(self) -> Rig: ...

    def cpu_seconds(self) -> float: ...

    def peak_bytes(self) -> int: ...


class Server(ABC):
    name: str
    process: Process
    port: int
    start_seconds: float
    """How long the last start took, until the server said that it was ready."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.data = rig.scratch / self.name
        self._log = rig.scratch / f"{self.name}.log"

    @contextmanager
    def running(self, dataset: Dataset, flags: Sequence[str] = ()) -> Iterator[None]:
        """Serves a fresh copy of `dataset`, which is thrown away afterwards."""
        with self.holding(dataset), self.started(flags):
            self._warm()
            yield

    @contextmanager
    def holding(self, dataset: Dataset) -> Iterator[None]:
        """Fills the data folder with a copy of `dataset`, and leaves the disk with nothing to write."""
        saved = self.rig.scratch / f"{self.name}-{dataset.name}"
        try:
            if not saved.exists():
                self._create()
                with self.started():
                    self._load(dataset)
                    self.stop()
                self.data.rename(saved)
            run(["cp", "-a", "--reflink=never", saved, self.data], self.rig.client_cpu)
            os.sync()
            yield
        finally:
            shutil.rmtree(self.data, ignore_errors=True)

    @contextmanager
    def started(self, flags: Sequence[str] = ()) -> Iterator[None]:
        """Serves the data folder as it is. Unless `stop` is called, the block ends in a crash."""
        began = time.monotonic()
        with self._log.open("w") as log, self._spawn(flags, log) as self.process:
            try:
                while not self._is_ready(self._log.read_text()):
                    if self.process.poll() is not None or time.monotonic() - began > STEP_SECONDS:
                        raise BenchError(f"{self.name} did not start")
                    time.sleep(0.002)
                self.start_seconds = time.monotonic() - began
                yield
            except (BenchError, OSError) as error:
                raise BenchError(f"{error}\n{self.name}'s log:\n{tail(self._log.read_text())}") from error

    def stop(self) -> None:
        """Both servers take SIGINT as the request for a last checkpoint and a clean stop."""
        self.process.send_signal(signal.SIGINT)
        try:
            status = self.process.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            raise BenchError(f"{self.name} did not stop in {STEP_SECONDS} s") from None
        if status != 0:
            raise BenchError(f"{self.name} stopped with status {status}")

    def url(self, database: str = DATABASE) -> str:
        return _url(self.port, database)

    def psql(self, *arguments: str | Path, database: str = DATABASE) -> Command:
        return [self.rig.program("psql"), "-XqAt", "-vON_ERROR_STOP=1", *arguments, self.url(database)]

    def sql(self, statement: str, database: str = DATABASE) -> str:
        return run(self.psql("-c", statement, database=database), self.rig.client_cpu).strip()

    def script(self, path: Path, database: str = DATABASE) -> str:
        return run(self.psql("-f", path, database=database), self.rig.client_cpu).strip()

    def expect(self, query: str, expected: object, database: str = DATABASE) -> None:
        if (found := self.sql(query, database)) != str(expected):
            raise BenchError(f"{self.name} answers `{query}` in {database} with {found!r}, not {expected}")

    def cpu_seconds(self) -> float:
        return usage.cpu_seconds(self.process.pid)

    @abstractmethod
    def peak_bytes(self) -> int: ...

    @abstractmethod
    def _spawn(self, flags: Sequence[str], log: IO[str]) -> AbstractContextManager[Process]: ...

    @abstractmethod
    def _is_ready(self, log: str) -> bool: ...

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def _load(self, dataset: Dataset) -> None: ...

    @abstractmethod
    def _warm(self) -> None: ...


class Dolerite(Server):
    name = "Dolerite"
    http_port: int
    redis_port: int
    bedrock_port: int

    def __init__(self, rig: Rig, binary: Path) -> None:
        super().__init__(rig)
        self.binary = binary

    def peak_bytes(self) -> int:
        return usage.status_bytes(self.process.pid, "VmHWM")

    def http_url(self, route: str) -> str:
        return f"http://{HOST}:{self.http_port}/{route}"

    def anonymous_bytes(self) -> int:
        return usage.status_bytes(self.process.pid, "RssAnon")

    def manifest_version(self) -> int:
        """Changes twice in a checkpoint: before it writes its pages, and after."""
        return (self.data / "shards/0/manifest").stat().st_mtime_ns

    def remove_spare_segments(self) -> None:
        """A reused segment keeps its old size, which `log_bytes` would count."""
        for path in self.data.glob("shards/0/log/*.spare"):
            path.unlink()

    def log_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.data.glob("shards/0/log/*.log"))

    def database_file(self) -> Path:
        """After a clean stop it is a complete SQLite file."""
        return self.data / "databases" / f"{DATABASE}.db"

    def database_bytes(self) -> int:
        return self.database_file().stat().st_size

    def _spawn(self, flags: Sequence[str], log: IO[str]) -> AbstractContextManager[Process]:
        listeners = [f"--{name}={HOST}:0" for name in ("pg", "http", "redis", "bedrock")]
        command: Command = [self.binary, "serve", "--data", self.data, "--threads", 1, *listeners, *flags]
        return spawn(command, self.rig.server_cpu, log)

    def _is_ready(self, log: str) -> bool:
        if "Ready" not in log.splitlines():
            return False
        ports = dict(re.findall(r"^  (psql|curl|redis-cli) .+:(\d+)/", log, re.MULTILINE))
        if len(ports) < 3:
            raise BenchError(
                "Dolerite is ready, but did not print a line for each of psql, curl and redis-cli"
            )
        self.port, self.http_port = int(ports["psql"]), int(ports["curl"])
        self.bedrock_port = int(re.findall(r"^  Bedrock.*:(\d+)$", log, re.MULTILINE)[0])
        self.redis_port = int(ports["redis-cli"])
        return True

    def _create(self) -> None:
        """The first start creates the folder."""

    def _load(self, dataset: Dataset) -> None:
        dataset.load(self)

    def _warm(self) -> None:
        """Its cache is the kernel's, which the copy has filled."""


class Postgres(Server):
    name = "PostgreSQL"
    SETTINGS = ("shared_buffers=2GB", "max_wal_size=8GB")

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        # PostgreSQL refuses to run as root.
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        if self._user:
            rig.scratch.chmod(0o711)

    @contextmanager
    def following(self, primary: "Postgres") -> Iterator[None]:
        """Runs as a streaming standby."""
        source = [f"--host={HOST}", f"--port={primary.port}", f"--username={USER}", "--checkpoint=fast"]
        try:
            self._make_folder()
            copy: Command = [
                self.rig.program("pg_basebackup"),
                *source,
                "--write-recovery-conf",
                "-D",
                self.data,
            ]
            run(copy, self.rig.server_cpu, self._user)
            with self.started():
                self._warm()
                yield
        finally:
            shutil.rmtree(self.data, ignore_errors=True)

    def peak_bytes(self) -> int:
        """Its memory only grows while its clients stay connected, so the latest is the peak."""
        return usage.proportional_bytes(self.process.pid)

    def _spawn(self, flags: Sequence[str], log: IO[str]) -> AbstractContextManager[Process]:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        place = [f"listen_addresses={HOST}", f"port={self.port}", "unix_socket_directories="]
        # Errors that a workload retries would otherwise each be written to the log.
        settings = [f"--{setting}" for setting in (*self.SETTINGS, *place, "log_min_messages=log")]
        command: Command = [self.rig.program("postgres"), "-D", self.data, *settings, *flags]
        return spawn(command, self.rig.server_cpu, log, self._user, signal.SIGQUIT)

    def _is_ready(self, log: str) -> bool:
        return "database system is ready to accept" in log

    def _make_folder(self) -> None:
        self.data.mkdir(mode=0o700)
        if self._user:
            os.chown(self.data, self._user.pw_uid, self._user.pw_gid)

    def _create(self) -> None:
        self._make_folder()
        # The C locale is its fastest, and compares text as SQLite does.
        options = ["--no-locale", "--encoding=UTF8", "--auth=trust", f"--username={USER}", "--no-sync"]
        run([self.rig.program("initdb"), *options, self.data], self.rig.server_cpu, self._user)

    def _load(self, dataset: Dataset) -> None:
        self.sql(f"CREATE DATABASE {DATABASE}", "postgres")
        self.sql("CREATE EXTENSION pg_prewarm")
        dataset.load(self)
        self.sql("VACUUM (FREEZE, ANALYZE)")

    def _warm(self) -> None:
        own = "relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i')"
        self.sql(f"SELECT pg_prewarm(oid) FROM pg_class WHERE {own}")


@dataclass(frozen=True)
class Nothing:
    """A server that answers pgbench without running anything."""

    rig: Rig
    pid: int
    port: int

    @staticmethod
    @contextmanager
    def running(rig: Rig, generator: Path) -> Iterator["Nothing"]:
        with spawn([generator, "serve-nothing", f"{HOST}:0"], rig.server_cpu) as process:
            assert process.stdout
            address = process.stdout.readline().strip()
            if not address.startswith(f"{HOST}:"):
                raise BenchError(f"the server that does nothing did not start: {address}")
            yield Nothing(rig, process.pid, int(address.rpartition(":")[2]))

    def url(self) -> str:
        return _url(self.port, DATABASE)

    def cpu_seconds(self) -> float:
        return usage.cpu_seconds(self.pid)

    def peak_bytes(self) -> int:
        return usage.status_bytes(self.pid, "VmHWM")


def _url(port: int, database: str) -> str:
    return f"postgres://{USER}@{HOST}:{port}/{database}?sslmode=disable&gssencmode=disable"
