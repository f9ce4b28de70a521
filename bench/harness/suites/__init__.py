"""The suites. Each module's WORKLOADS maps names to functions that measure and add rows to the report."""

from ..bench import Workload
from . import backup, cache, clients, cluster, concurrent, engine, jobs, promises, scale, soak

SUITES: dict[str, dict[str, Workload]] = {
    "engine": engine.WORKLOADS,
    "promises": promises.WORKLOADS,
    "clients": clients.WORKLOADS,
    "concurrent": concurrent.WORKLOADS,
    "cluster": cluster.WORKLOADS,
    "scale": scale.WORKLOADS,
    "jobs": jobs.WORKLOADS,
    "cache": cache.WORKLOADS,
    "backup": backup.WORKLOADS,
    "soak": soak.WORKLOADS,
}
NEED_GENERATOR = {"spread-inserts", "hrana", *jobs.WORKLOADS, *scale.WORKLOADS}
