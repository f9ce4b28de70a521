"""Several servers on one machine. Nothing is pinned: they and their client share both CPUs."""

import json
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from .bench import Bench
from .process import STEP_SECONDS, BenchError
from .servers import HOST, Dataset, Dolerite, Postgres, Rig, Server

FOUNDERS = 3

_OPENER = build_opener(ProxyHandler({}))


@dataclass(frozen=True)
class Together:
    """Servers whose CPU time and memory are added up."""

    servers: Sequence[Server]

    @property
    def rig(self) -> Rig:
        return self.servers[0].rig

    def cpu_seconds(self) -> float:
        return sum(server.cpu_seconds() for server in self.servers)

    def peak_bytes(self) -> int:
        return sum(server.peak_bytes() for server in self.servers)

    def manifest_versions(self) -> set[int]:
        """They change when Dolerite takes a checkpoint."""
        manifests = (path for server in self.servers for path in server.data.glob("shards/*/manifest"))
        return {path.stat().st_mtime_ns for path in manifests}


class Cluster:
    """Three founders, and any that join later. The nodes are called n0, n1 and so on."""

    def __init__(self, bench: Bench, flags: Sequence[str], founding_flags: Sequence[str] = ()) -> None:
        self.nodes: list[Dolerite] = []
        self._bench = bench
        self._own_flags: list[list[str]] = []
        self._running: list[ExitStack] = []
        self._stack = ExitStack()
        peers = _free_addresses(FOUNDERS)
        self._flags = [f"--join={','.join(peers)}", *flags]
        for peer in peers:
            self._add(peer, founding_flags)

    @contextmanager
    def running(self, dataset: Dataset | None = None) -> Iterator["Cluster"]:
        """The first node brings `dataset`, and the others are filled from it."""
        with self._stack:
            if dataset:
                self._stack.enter_context(self.nodes[0].holding(dataset))
            self._launch(self.nodes)
            yield self

    def grow(self, count: int, flags: Sequence[str] = ()) -> None:
        self._launch([self._add(peer, flags) for peer in _free_addresses(count)])

    def start(self, node: Dolerite) -> None:
        number = self.nodes.index(node)
        self._running[number].close()
        self._running[number].enter_context(node.started([*self._own_flags[number], *self._flags]))

    def wait_until_healthy(self) -> None:
        wait_until(lambda: all(map(_is_healthy, self.nodes)), "the cluster did not become healthy")

    def is_balanced(self) -> bool:
        """Just after a node has joined, `balanced` may still be about the cluster without it."""
        reports = [status(node) for node in self.nodes]
        leaders = [[shard["leader"] for shard in report["shards"]] for report in reports]
        is_agreed = all(one == leaders[0] and None not in one for one in leaders)
        all_lead = len(set(leaders[0])) == min(len(self.nodes), len(leaders[0]))
        return is_agreed and all_lead and all(report["balanced"] for report in reports)

    def named(self, name: str) -> Dolerite:
        return self.nodes[int(name.removeprefix("n"))]

    def leader(self) -> Dolerite:
        return self.named(status(self.nodes[0])["shards"][0]["leader"])

    def followers(self) -> list[Dolerite]:
        leader = self.leader()
        return [node for node in self.nodes if node is not leader]

    def _add(self, peer: str, flags: Sequence[str]) -> Dolerite:
        number = len(self.nodes)
        self.nodes.append(Dolerite(_unpinned(self._bench, number), self._bench.dolerite.binary))
        self._own_flags.append([f"--node=n{number}", f"--peer={peer}", *flags])
        self._running.append(ExitStack())
        return self.nodes[-1]

    def _launch(self, nodes: Sequence[Dolerite]) -> None:
        for node in nodes:
            self._stack.callback(shutil.rmtree, node.data, ignore_errors=True)
            self._stack.enter_context(self._running[self.nodes.index(node)])
            self.start(node)
        self.wait_until_healthy()


@contextmanager
def replicated_postgres(bench: Bench, dataset: Dataset) -> Iterator[list[Postgres]]:
    """A primary, and then its two standbys, of which one must have synced each commit."""
    primary, *standbys = servers = [Postgres(_unpinned(bench, number)) for number in range(FOUNDERS)]
    with primary.running(dataset, ["--synchronous_standby_names=ANY 1 (*)"]), ExitStack() as stack:
        for standby in standbys:
            stack.enter_context(standby.following(primary))
        in_quorum = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'quorum'"
        wait_until(lambda: primary.sql(in_quorum) == str(len(standbys)), "the standbys did not connect")
        yield servers


def status(node: Dolerite) -> dict[str, Any]:
    with _OPENER.open(node.http_url("v1/status")) as reply:
        return dict(json.load(reply))


def wait_until(is_so: Callable[[], bool], complaint: str) -> None:
    began = time.monotonic()
    while not is_so():
        if time.monotonic() - began > STEP_SECONDS:
            raise BenchError(f"{complaint} in {STEP_SECONDS} s")
        time.sleep(0.05)


def _unpinned(bench: Bench, number: int) -> Rig:
    """The first has the scratch folder itself, where the datasets are saved."""
    both = f"{bench.rig.server_cpu},{bench.rig.client_cpu}"
    scratch = bench.rig.scratch / f"n{number}" if number else bench.rig.scratch
    scratch.mkdir(exist_ok=True)
    return replace(bench.rig, scratch=scratch, server_cpu=both, client_cpu=both)


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [f"{HOST}:{probe.getsockname()[1]}" for probe in probes]


def _is_healthy(node: Dolerite) -> bool:
    try:
        with _OPENER.open(node.http_url("health")):
            return True
    except HTTPError:
        return False
