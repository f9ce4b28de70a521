"""The suites. Each module's WORKLOADS maps names to functions that measure and add rows to the report."""

from ..bench import Workload
from . import (
    backup,
    cache,
    catalog,
    clients,
    cluster,
    concurrent,
    damage,
    engine,
    jobs,
    promises,
    reads,
    scale,
    shards,
    soak,
    steady,
    translation,
    uuids,
    ycsb,
)

SUITES: dict[str, dict[str, Workload]] = {
    "engine": engine.WORKLOADS,
    "reads": reads.WORKLOADS,
    "uuid": uuids.WORKLOADS,
    "ycsb": ycsb.ON_ONE_NODE,
    "ycsb-cluster": ycsb.ON_THREE_NODES,
    "key-value": {"get-pipelined": cache.WORKLOADS["get-pipelined"]},
    "steady": steady.WORKLOADS,
    "promises": promises.WORKLOADS,
    "clients": clients.WORKLOADS,
    "catalog": catalog.WORKLOADS,
    "concurrent": concurrent.WORKLOADS,
    "cluster": cluster.WORKLOADS,
    "scale": scale.WORKLOADS,
    "shards": shards.WORKLOADS,
    "jobs": jobs.WORKLOADS,
    "cache": cache.WORKLOADS,
    "backup": backup.WORKLOADS,
    "damage": damage.WORKLOADS,
    "translation": translation.WORKLOADS,
    "soak": soak.WORKLOADS,
}
NEED_GENERATOR = {"point", "spread-inserts", "hrana", *jobs.WORKLOADS, *scale.WORKLOADS, *uuids.WORKLOADS}
NEED_IN_PROCESS = {*reads.WORKLOADS, *uuids.WORKLOADS}
NEED_GO_YCSB = {*ycsb.ON_ONE_NODE, *ycsb.ON_THREE_NODES}
