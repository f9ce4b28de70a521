"""Runs the same random statements on the server and on PostgreSQL, and fails if an answer differs.

An answer is the rows, byte for byte and in order, and the types of the columns, with all integer types as one.

| PostgreSQL             | The server answers                             | The server gives an error |
|------------------------|------------------------------------------------|---------------------------|
| answers                | must be the same answer; counts as answered    | counts as refused         |
| data error (class 22)  | fails, unless the statement may skip operands  | passes                    |
| any other error        | not compared                                   | not compared              |

A statement may skip operands if it has a condition, CASE, coalesce or the like. Neither database promises which operands
it then evaluates, so only one may meet the bad value. Any other error means that the statement is not valid in
PostgreSQL, and there must be few of those. An internal error or a lost connection always fails.

DOLERITE_SEED is a number or `fresh`, DOLERITE_SEEDS is the number of rounds, SHOW_WRONG is the number of
differences to print, and SHOW_REFUSALS=1 lists what was refused.
"""

import os
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random, SystemRandom

from expressions import FOREIGN, ORDERED, Writer
from psycopg import pq
from values import COLUMNS, OIDS, VALUES, ZONES, quote

ROUNDS = 20
STATEMENTS_IN_A_ROUND = 400
ROWS = 6
LEAST_ANSWERED = 0.99
MOST_INVALID = 0.03
INTEGER_OIDS = {20, 21, 23}
MAY_SKIP = re.compile(r"\b(CASE|coalesce|JOIN|nullif|AND|OR|IN|WHERE|EXISTS|NULL)\b|, id\)")

QUERIES = {
    "value": [
        "SELECT <{kind}> FROM t ORDER BY id",
        *(f"SELECT <{kind}> FROM t ORDER BY id" for kind in VALUES),
    ],
    "condition": ["SELECT id FROM t WHERE <bool> ORDER BY id"],
    "order": [
        form.replace("KIND", kind)
        for kind in ORDERED
        for form in [
            "SELECT id FROM t ORDER BY <KIND> NULLS FIRST, id",
            "SELECT <KIND> AS x, id FROM t ORDER BY x DESC NULLS LAST, 2",
            "SELECT id FROM (SELECT <KIND> AS x, id FROM t) AS q ORDER BY x NULLS LAST, id",
            "SELECT min(id), count(*) FROM t GROUP BY <KIND> ORDER BY 1",
            "SELECT count(*) FROM (SELECT <KIND> FROM t UNION SELECT <KIND> FROM t) AS q",
            "SELECT i, k FROM (SELECT id i, <KIND> x FROM t) a JOIN (SELECT id k, <KIND> y FROM t) b ON x = y ORDER BY 1, 2",
            "SELECT count(*) FROM (SELECT DISTINCT <KIND> FROM t) AS q",
            "SELECT <KIND>, id FROM t UNION ALL SELECT <KIND?>, -id - 1 FROM t ORDER BY 1 NULLS LAST, 2",
            "SELECT count(*) FROM ((SELECT <KIND> FROM t) UNION VALUES (NULL::KIND) UNION (SELECT <KIND> FROM t)) AS q",
            "SELECT count(*) OVER (PARTITION BY <KIND>), lag(<KIND>) OVER (ORDER BY id) FROM t ORDER BY id",
            "SELECT rank() OVER (ORDER BY <KIND> NULLS FIRST) FROM t ORDER BY id",
        ]
    ],
    "aggregate": [
        *(f"SELECT count(DISTINCT <{kind}>) FROM t" for kind in ORDERED),
        *(f"SELECT {name}(<bool>) FROM t" for name in ["bool_and", "bool_or", "every"]),
        *(
            f"SELECT {name}(<{kind}>) FROM t"
            for name in ["min", "max"]
            for kind in ["date", "timestamptz"]
        ),
        *(f"SELECT trim_scale({name}(<numeric>)) FROM t" for name in ["min", "max"]),
        *(f"SELECT {name}(<numeric>) FROM t" for name in ["sum", "avg"] * 2),
        *(
            f"SELECT {name}(<numeric>) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t ORDER BY id"
            for name in ["sum", "avg"]
        ),
        "SELECT ok, round(avg(<numeric>), 2) FROM t GROUP BY ok HAVING sum(<numeric>) > avg(p) ORDER BY 1 NULLS FIRST",
        "SELECT sum(<numeric>) FILTER (WHERE <bool>) FROM t",
        "SELECT string_agg(<numeric>::text, ',' ORDER BY id), array_agg(<{kind}> ORDER BY id) FROM t",
        "SELECT jsonb_agg(<{kind}> ORDER BY id) FROM t",
    ],
}


@dataclass
class Failure:
    state: str
    message: str


class Database:
    def __init__(self, options):
        self.connection = pq.PGconn.connect(options.encode())
        if self.connection.status != pq.ConnStatus.OK:
            sys.exit(self.connection.error_message.decode())

    def run(self, sql, values=(), oids=(), formats=(), is_binary=False):
        """The types and rows of the result, or a Failure."""
        result = self.connection.exec_params(sql.encode(), values, oids, formats, int(is_binary))
        if result.status == pq.ExecStatus.FATAL_ERROR:
            state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"XX000").decode()
            if state.startswith("XX"):
                sys.exit(f"{sql}\n{values}\n{result.error_message.decode()}")
            return Failure(state, result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY).decode())
        types = [result.ftype(column) for column in range(result.nfields)]

        def cell(row, column):
            value = result.get_value(row, column)
            is_integer = is_binary and value is not None and types[column] in INTEGER_OIDS
            return int.from_bytes(value, "big", signed=True) if is_integer else value

        rows = [
            [cell(row, column) for column in range(len(types))] for row in range(result.ntuples)
        ]
        return [20 if oid in INTEGER_OIDS else oid for oid in types], rows


class Comparison:
    def __init__(self):
        self.ours = Database("")
        self.reference = Database(
            f"port={os.environ['REFERENCE_PORT']} password={os.environ['REFERENCE_PASSWORD']} user=postgres dbname=postgres"
        )
        self.outcomes = defaultdict(Counter)
        self.refusals = defaultdict(list)
        self.wrong = []

    def prepare(self, sql):
        for database in (self.reference, self.ours):
            if isinstance(result := database.run(sql), Failure):
                sys.exit(f"{sql}\n{result}")

    def round(self, seed):
        random = Random(seed)
        zone = random.choice(ZONES)
        self.prepare(f"SET TIME ZONE '{zone}'")
        self.create_tables(random)
        for _ in range(STATEMENTS_IN_A_ROUND):
            topic = random.choice([*QUERIES, "value", "value", "stored"])
            writer = Writer(random)
            if topic == "stored":
                self.prepare("DELETE FROM copy")
                self.prepare("INSERT INTO copy SELECT * FROM t")
                statements = store(writer)
            else:
                statements = [
                    writer.fill(random.choice(QUERIES[topic]), random.choice([2, 2, 3, 4]))
                ]
            outcome = self.compare(
                statements,
                writer.parameters,
                random.random() < 0.25,
                f"DOLERITE_SEED={seed}, {zone}",
            )
            self.outcomes[topic][outcome] += 1

    def create_tables(self, random):
        columns = [
            (kind, name, declared)
            for kind, names in COLUMNS.items()
            for name, declared in names.items()
        ]
        definition = ", ".join(f"{name} {declared}" for _, name, declared in columns)
        for table in ("t", "copy"):
            self.prepare(f"DROP TABLE IF EXISTS {table}")
            self.prepare(f"CREATE TABLE {table} (id int4, {definition})")
        for kind, name, _ in columns:
            if kind != "json" and random.random() < 0.5:
                self.prepare(f"CREATE INDEX t_{name} ON t ({name})")
        for row in range(ROWS):
            cells = (
                "NULL" if random.random() < 0.1 else quote(VALUES[kind](random))
                for kind, _, _ in columns
            )
            self.prepare(f"INSERT INTO t VALUES ({row}, {', '.join(cells)})")

    def encode(self, kind, text, is_binary):
        if not is_binary:
            return text.encode()
        _, [[value]] = self.reference.run(
            "SELECT $1", [text.encode()], [OIDS[kind]], [0], is_binary=True
        )
        return value.to_bytes(4, "big", signed=True) if kind == "int4" else value

    def compare(self, statements, parameters, is_binary, setting):
        """The first statement takes the parameters, and the last gives the answer."""
        values = [self.encode(kind, text, binary) for kind, text, _, binary in parameters]
        oids, formats = (
            [parameter[2] for parameter in parameters],
            [int(parameter[3]) for parameter in parameters],
        )

        def answer(database):
            result = database.run(statements[0], values, oids, formats, is_binary)
            for sql in statements[1:]:
                result = (
                    result
                    if isinstance(result, Failure)
                    else database.run(sql, is_binary=is_binary)
                )
            return result

        expected, actual = answer(self.reference), answer(self.ours)
        outcome = judge(statements[0], expected, actual)
        case = f"{'; '.join(statements)}  {parameters or ''}"
        if outcome == "wrong":
            self.wrong.append(
                (
                    len(case),
                    f"{case}\n  {setting}\n  PostgreSQL: {expected}\n  Dolerite:   {actual}",
                )
            )
        elif outcome == "refused":
            self.refusals[re.sub(r'".*"', '"..."', actual.message)].append(case)
        return outcome

    def report(self):
        for _, case in sorted(self.wrong)[: int(os.environ.get("SHOW_WRONG", "10"))]:
            print(case)
        if os.environ.get("SHOW_REFUSALS"):
            for message, cases in sorted(self.refusals.items(), key=lambda item: -len(item[1])):
                print(f"{len(cases):5} {message}\n      {min(cases, key=len)}")
        total = sum(self.outcomes.values(), Counter())
        for topic, counts in [*sorted(self.outcomes.items()), ("all", total)]:
            listed = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
            print(f"{topic:10} {share_answered(counts):7.2%} answered: {listed}")
        if self.wrong:
            sys.exit(f"{len(self.wrong)} answers differ from PostgreSQL's")
        if share_answered(total) < LEAST_ANSWERED:
            sys.exit(f"less than {LEAST_ANSWERED:.0%} was answered")
        if total["invalid"] > MOST_INVALID * total.total():
            sys.exit("too many statements are not valid in PostgreSQL")


def store(writer):
    """A statement that writes one column of `copy`, and one that reads it back."""
    kind = writer.random.choice([kind for kind in FOREIGN if kind in COLUMNS])
    column = writer.random.choice(list(COLUMNS[kind]))
    source = writer.random.choice(
        {"numeric": ["numeric", "numeric", "float8", "int4"]}.get(kind, [kind])
    )
    choice = writer.random.random()
    if choice < 0.2:
        return [
            writer.fill(f"UPDATE copy SET {column} = <{source}?> WHERE <bool>", 3),
            f"SELECT {column} FROM copy ORDER BY id",
        ]
    if choice < 0.7:
        rows = f"VALUES (-1, {writer.fill(f'<{source}?>', 3, has_table=False)})"
    else:
        rows = writer.fill(f"SELECT -id - 1, <{source}> FROM t", 3)
    return [f"INSERT INTO copy (id, {column}) {rows}", f"SELECT {column} FROM copy ORDER BY id"]


def judge(sql, expected, actual):
    if not isinstance(expected, Failure):
        return (
            "refused" if isinstance(actual, Failure) else "same" if actual == expected else "wrong"
        )
    if not expected.state.startswith("22"):
        return "invalid"
    if isinstance(actual, Failure):
        return "errors in both"
    return "errors skipped" if MAY_SKIP.search(sql) else "wrong"


def share_answered(counts):
    return counts["same"] / max(1, counts["same"] + counts["refused"] + counts["wrong"])


def check_the_judge():
    one, other, bad_value = ([1700], [[b"2.50"]]), ([1700], [[b"2.5"]]), Failure("22012", "")
    assert judge("SELECT p", one, other) == judge("SELECT p / 0", bad_value, one) == "wrong"
    assert judge("SELECT p", one, bad_value) == "refused"


def main():
    check_the_judge()
    given = os.environ.get("DOLERITE_SEED")
    first = SystemRandom().getrandbits(32) if given == "fresh" else int(given or 1)
    rounds = int(os.environ.get("DOLERITE_SEEDS", 1 if given and given != "fresh" else ROUNDS))
    print(f"DOLERITE_SEED={first} DOLERITE_SEEDS={rounds}")
    comparison = Comparison()
    for seed in range(first, first + rounds):
        comparison.round(seed)
    comparison.report()


if __name__ == "__main__":
    main()
