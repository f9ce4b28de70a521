"""The suites. Each module's WORKLOADS maps names to functions that measure and add rows to the report."""

from ..bench import Workload
from . import engine

SUITES: dict[str, dict[str, Workload]] = {
    "engine": engine.WORKLOADS,
}
