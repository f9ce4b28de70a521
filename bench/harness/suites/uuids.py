"""Single-row inserts with a random UUID for a key: over the network, beside stock SQLite in process."""

import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..bench import Bench, Workload
from ..charts import Chart
from ..compare import (
    alternate,
    checkpoint_caveat,
    costs_rows,
    early_checkpoints,
    early_checkpoints_note,
    ratio_row,
)
from ..datasets import users_schema
from ..in_process import Race, command, race
from ..load import Plan, Run, generator, measure
from ..report import Table, number
from ..servers import DATABASE, Dataset

WRITERS = (1, 3, 100, 1000)
SECONDS = 10
CHECKPOINT_LOG_SIZE = "16MiB"
DURABLE, UNSYNCED, STOCK = "Dolerite, durable", "Dolerite, synchronous_commit = off", "Stock SQLite"
TARGETS = {(DURABLE, 100): 2, (UNSYNCED, 3): 1.5}
USERS = Dataset("users", lambda server: server.sql(users_schema()))

RATIOS = Table(
    "Inserts with a random UUID key",
    ("Workload", "Per second", "Against, per second", "Ratio", "Target", "Met"),
    f"""\
A transaction for each row, into a table that starts empty and has two indexes on its key. Dolerite has one
core, and `bench/load` writes to it over loopback from the other. Stock SQLite is in process with a thread for
each writer on both cores, WAL and `synchronous = NORMAL`, so it does not sync its commits. A row is against
stock SQLite unless it says otherwise.
{early_checkpoints_note(CHECKPOINT_LOG_SIZE)}""",
)
CHART = Chart(
    "uuid-inserts",
    "Inserts with a random UUID key",
    "Rows per second, a transaction each. Dolerite over the network; stock SQLite in process, unsynced.",
    x_axis="writers",
    is_to_scale=False,
)


def _on_dolerite(bench: Bench, plan: Plan, writers: int, is_durable: bool) -> Run:
    assert bench.generator
    server = bench.dolerite
    with server.running(USERS, early_checkpoints(plan, CHECKPOINT_LOG_SIZE)):
        client = generator(bench.generator, "uuid-insert", server.port, writers, [DATABASE])
        result = measure(server, [*client, f"--set=synchronous_commit={'on' if is_durable else 'off'}"], plan)
        # Others see a write once it is durable, and this one waits for all before it.
        server.sql("DELETE FROM users WHERE false")
        server.expect("SELECT count(*) FROM users", result.transactions)
    return result


def _on_stock(bench: Bench, plan: Plan, writers: int) -> Race:
    with tempfile.TemporaryDirectory(dir=bench.rig.scratch) as folder:
        with bench.dolerite.holding(USERS):
            file = Path(shutil.copy(bench.dolerite.database_file(), folder))
        os.sync()
        inserting = command(bench, plan, ["insert", f"--writers={writers}", file])
        return race(inserting, f"{bench.rig.server_cpu},{bench.rig.client_cpu}")


def _inserts(bench: Bench) -> None:
    durable_rates = {}
    for writers in WRITERS:
        plan = replace(bench.plan(SECONDS, log_share=0.1), warm_up=2)
        sides: dict[str, Callable[[], Run | Race]] = {
            DURABLE: partial(_on_dolerite, bench, plan, writers, True),
            UNSYNCED: partial(_on_dolerite, bench, plan, writers, False),
            STOCK: partial(_on_stock, bench, plan, writers),
        }
        runs = alternate(bench, f"uuid x{writers}", sides, lambda one: f"{number(one.per_second)}/s")
        rates = {side: statistics.median(one.per_second for one in each) for side, each in runs.items()}
        ours = {side: [one for one in runs[side] if isinstance(one, Run)] for side in (DURABLE, UNSYNCED)}
        count = f"{writers:,} writer{'s' * (writers > 1)}"
        for side, each in ours.items():
            target, caveat = TARGETS.get((side, writers)), checkpoint_caveat(each)
            ratio_row(bench, RATIOS, f"{side}, {count}", rates[side], rates[STOCK], target, caveat)
        costs_rows(bench, f"uuid, {count}", ours)
        for side, rate in rates.items():
            bench.report.plot(CHART, "", side, writers, rate)
        durable_rates[writers] = rates[DURABLE]
    label = f"{DURABLE}, 1,000 writers against 100"
    ratio_row(bench, RATIOS, label, durable_rates[1000], durable_rates[100], 1)


WORKLOADS: dict[str, Workload] = {"uuid": _inserts}
