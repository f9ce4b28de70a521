"""psycopg 3: names its parameters' types, and prepares a statement once it has run five times."""

import threading
import unittest
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import psycopg
from psycopg import errors
from psycopg.types.json import Json, Jsonb
from psycopg_pool import ConnectionPool

VALUES = [
    ("BOOLEAN", True),
    ("SMALLINT", -32768),
    ("INT4", 2**31 - 1),
    ("INTEGER", 2**63 - 1),
    ("REAL", 0.1 + 0.2),
    ("REAL", float("-inf")),
    ("NUMERIC", Decimal("-12345.678")),
    ("TEXT", "007 naïve"),
    ("BLOB", b"\x00\xffA"),
    ("DATE", date(2026, 1, 31)),
    ("TIMESTAMP", datetime.fromisoformat("2026-01-31 12:00:00.123456")),
    ("TIMESTAMPTZ", datetime(2026, 1, 31, tzinfo=timezone(timedelta(hours=5, minutes=30)))),
    ("UUID", UUID("00112233-4455-6677-8899-aabbccddeeff")),
    ("INT[]", [1, None, 2**40]),
    ("TEXT[]", ["", "NULL", 'a,"b"\\']),
    ("NUMERIC[]", [Decimal("1.50")]),
    ("JSON", Json({"a": [1, None]})),
    ("JSONB", Jsonb({"a": "é"})),
]
ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"


class Psycopg(unittest.TestCase):
    def setUp(self):
        self.db = self.enterContext(psycopg.connect(autocommit=True))
        self.db.execute("DROP TABLE IF EXISTS t; CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)")

    def totals(self):
        return self.db.execute("SELECT count(*), sum(id) FROM t").fetchone()

    def test_every_type_there_and_back(self):
        for declared, value in VALUES:
            self.db.execute(f"DROP TABLE IF EXISTS v; CREATE TABLE v(v {declared})")
            self.db.execute("INSERT INTO v VALUES (%t), (%b), (%s)", [value, value, None])
            plain = getattr(value, "obj", value)
            for binary in (False, True):
                with self.subTest(declared=declared, binary=binary):
                    sql = "SELECT v FROM v WHERE v = %s OR v IS NULL"
                    rows = self.db.execute(sql, [value], binary=binary).fetchall()
                    self.assertEqual(rows, [(plain,), (plain,), (None,)])
                    self.assertIs(type(rows[0][0]), type(plain))

    def test_parameters_out_of_order(self):
        cursor = psycopg.RawCursor(self.db)
        self.assertEqual(cursor.execute("SELECT $2, $1", ["x", 7]).fetchone(), (7, "x"))

    def test_a_list_is_an_array(self):
        self.db.execute("INSERT INTO t VALUES (1, 'a'), (2, 'b,\"c\"'), (3, NULL)")
        for condition, value, ids in [
            ("id = ANY({})", [1, 3, 2**40], [1, 3]),
            ("id = ANY({})", [], []),
            ("id <> ALL({})", [1], [2, 3]),
            ("id <> ALL({})", [1, None], []),
            ("name = ANY({})", ['b,"c"', "NULL"], [2]),
            ("id IN (SELECT * FROM unnest({}::int8[]))", [2, 3], [2, 3]),
        ]:
            for placeholder in ["%s", "%t", "%b"]:
                sql = f"SELECT id FROM t WHERE {condition.format(placeholder)} ORDER BY id"
                with self.subTest(sql=sql, value=value):
                    self.assertEqual([id for (id,) in self.db.execute(sql, [value])], ids)
        with self.assertRaises(psycopg.ProgrammingError):
            self.db.execute("SELECT id FROM t WHERE id NOT IN (%s)", [[1, 2]])
        for column, value in [("id", []), ("name", ["a", "b"])]:
            with self.assertRaises(psycopg.DatabaseError) as raised:
                self.db.execute(f"DELETE FROM t WHERE {column} NOT IN (%s)", [value])
            self.assertIn("<> ALL", raised.exception.diag.message_hint)

    def test_a_violation_names_its_constraint(self):
        with self.assertRaises(errors.UniqueViolation) as raised:
            self.db.execute("INSERT INTO t VALUES (1, 'a'), (1, 'b')")
        fields = raised.exception.diag
        self.assertEqual((fields.table_name, fields.constraint_name), ("t", "t_pkey"))

    def test_a_statement_answers_alike_once_prepared(self):
        for count in range(1, 10):
            self.db.execute("INSERT INTO t VALUES (%s, 'a')", [count])
            self.assertEqual(self.totals(), (count, count * (count + 1) // 2))

    def test_transactions_and_errors(self):
        with self.db.transaction():
            self.db.cursor().executemany("INSERT INTO t VALUES (%s, %s)", [(1, "a"), (2, "b")])
            with self.assertRaises(errors.UniqueViolation), self.db.transaction():
                self.db.execute("INSERT INTO t VALUES (3, 'c')")
                self.db.execute("INSERT INTO t VALUES (1, 'again')")
        self.db.autocommit = False
        self.db.execute("DELETE FROM t")
        with self.assertRaises(errors.UndefinedTable):
            self.db.execute("SELECT * FROM missing")
        with self.assertRaises(errors.InFailedSqlTransaction):
            self.totals()
        self.db.rollback()
        self.assertEqual(self.totals(), (2, 3))

    def test_copy_and_a_named_cursor(self):
        rows = [(number, f"tab\t{number}") for number in range(3000)]
        with self.db.cursor().copy("COPY t FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        with self.db.cursor().copy("COPY t TO STDOUT (FORMAT binary)") as copy:
            copy.set_types(["int8", "text"])
            self.assertEqual(list(copy.rows()), rows)
        with self.db.transaction(), self.db.cursor("named") as cursor:
            cursor.execute("SELECT * FROM t WHERE id >= %s", [10])
            cursor.scroll(5)
            self.assertEqual(list(cursor), rows[15:])

    def test_cancel(self):
        done = threading.Event()

        def keep_cancelling():
            while not done.wait(0.05):
                self.db.cancel_safe()

        canceller = threading.Thread(target=keep_cancelling)
        canceller.start()
        try:
            self.assertRaises(errors.QueryCanceled, self.db.execute, ENDLESS)
        finally:
            done.set()
            canceller.join()
        self.assertEqual(self.totals(), (0, None))

    def test_a_pool_uses_its_connection_again(self):
        sessions = set()
        with ConnectionPool(min_size=1, check=ConnectionPool.check_connection) as pool:
            for number in range(3):
                with pool.connection() as db:
                    db.execute("INSERT INTO t VALUES (%s, 'a')", [number])
                    sessions.add(db.info.backend_pid)
        self.assertEqual((len(sessions), self.totals()), (1, (3, 3)))


class InItsOwnTransaction(unittest.TestCase):
    """By default psycopg sends BEGIN ahead of a program's first statement."""

    def setUp(self):
        self.db = self.enterContext(psycopg.connect())
        self.db.execute(
            """DROP TABLE IF EXISTS parent; DROP TABLE IF EXISTS child;
            CREATE TABLE parent(id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1), (2);
            CREATE TABLE child(id INTEGER REFERENCES parent ON DELETE CASCADE);
            INSERT INTO child VALUES (1), (2)"""
        )
        self.db.commit()

    def children(self):
        return self.db.execute("SELECT id FROM child").fetchall()

    def rebuild(self, condition):
        self.db.execute("CREATE TABLE new(id INTEGER PRIMARY KEY, note TEXT)")
        self.db.execute(f"INSERT INTO new(id) SELECT id FROM parent WHERE {condition}")
        self.db.execute("DROP TABLE parent")
        self.db.execute("ALTER TABLE new RENAME TO parent")
        self.db.commit()

    def test_a_rebuild_keeps_the_children_or_fails(self):
        self.assertRaises(errors.ForeignKeyViolation, self.rebuild, "id = 1")
        self.rebuild("true")
        self.assertEqual(self.children(), [(1,), (2,)])

    def test_foreign_keys_can_be_turned_off(self):
        self.db.execute("PRAGMA foreign_keys = OFF")
        self.db.execute("DELETE FROM parent")
        self.db.commit()
        self.assertEqual(self.children(), [(1,), (2,)])

    def test_begin_takes_effect_or_fails(self):
        self.db.execute("BEGIN IMMEDIATE")
        with psycopg.connect(autocommit=True, options="-c lock_timeout=50ms") as rival:
            self.assertRaises(errors.LockNotAvailable, rival.execute, "DELETE FROM child")
        self.db.rollback()
        self.children()
        self.assertRaises(errors.ActiveSqlTransaction, self.db.execute, "BEGIN AS OF COMMIT 1")
        self.db.rollback()
