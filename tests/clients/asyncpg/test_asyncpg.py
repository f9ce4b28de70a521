"""asyncpg: encodes and decodes in binary, by the types that the server describes."""

import io
import unittest
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import asyncpg

VALUES = [
    ("BOOLEAN", False),
    ("SMALLINT", -32768),
    ("INT4", 2**31 - 1),
    ("INTEGER", -(2**63)),
    ("REAL", 0.1 + 0.2),
    ("NUMERIC", Decimal("-12345.678")),
    ("TEXT", "007 naïve"),
    ("BLOB", b"\x00\xffA"),
    ("DATE", date(1999, 12, 31)),
    ("TIMESTAMP", datetime.fromisoformat("2026-01-31 12:00:00.123456")),
    ("TIMESTAMPTZ", datetime(2026, 1, 31, tzinfo=timezone(timedelta(hours=-8)))),
    ("UUID", UUID("00112233-4455-6677-8899-aabbccddeeff")),
    ("JSON", '{"a": [1, null]}'),
    ("JSONB", '{"a": "é"}'),
]
ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"


class Asyncpg(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        self.db = await asyncpg.connect()
        self.addAsyncCleanup(self.db.close)
        await self.db.execute(
            "DROP TABLE IF EXISTS t; CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)"
        )

    async def totals(self):
        return tuple(await self.db.fetchrow("SELECT count(*), sum(id) FROM t"))

    async def test_every_type_there_and_back(self):
        for number, (declared, value) in enumerate(VALUES):
            with self.subTest(declared=declared):
                table = f"v{number}"
                await self.db.execute(f"CREATE TABLE {table}(v {declared})")
                await self.db.execute(f"INSERT INTO {table} VALUES ($1), ($2)", value, None)
                rows = await self.db.fetch(
                    f"SELECT v FROM {table} WHERE v IS $1 OR v IS NULL", value
                )
                self.assertEqual([row["v"] for row in rows], [value, None])
                self.assertIsInstance(rows[0]["v"], type(value))

    async def test_parameters_take_their_types_from_the_sql(self):
        self.assertEqual(tuple(await self.db.fetchrow("SELECT $2, $1", "x", "y")), ("y", "x"))
        await self.db.executemany("INSERT INTO t VALUES ($2, $1)", [("a", 1), ("b", 2)])
        self.assertEqual(await self.db.fetchval("SELECT id * $1 FROM t LIMIT $2", 1.5, 1), 1.5)
        self.assertEqual(await self.db.fetchval("SELECT count(*) FROM t WHERE id + $1 > 2", 0.1), 1)
        self.assertEqual(await self.db.fetchval("SELECT $1::int8 + 1", 41), 42)

    async def test_a_list_is_an_array(self):
        load = "INSERT INTO t SELECT * FROM unnest($1::int8[], $2::text[])"
        await self.db.execute(load, [1, 2, 3], ["a", 'b,"c"', None])
        for condition, value, ids in [
            ("id = ANY($1)", [1, 3, 9], [1, 3]),
            ("id = ANY($1::int[])", [], []),
            ("id <> ALL($1)", [1], [2, 3]),
            ("name = ANY($1)", ['b,"c"', "NULL"], [2]),
        ]:
            with self.subTest(condition=condition):
                rows = await self.db.fetch(f"SELECT id FROM t WHERE {condition} ORDER BY id", value)
                self.assertEqual([row["id"] for row in rows], ids)
        days = [date(2026, 1, 31), None]
        self.assertEqual(await self.db.fetchval("SELECT $1::date[]", days), days)
        self.assertEqual(await self.db.fetchval("SELECT array_agg(id) FROM t"), [1, 2, 3])

    async def test_transactions_and_errors(self):
        async with self.db.transaction():
            first = await self.db.fetchval("INSERT INTO t VALUES (1, 'a'), (2, 'b') RETURNING id")
            with self.assertRaises(asyncpg.UniqueViolationError):
                async with self.db.transaction():
                    await self.db.execute("INSERT INTO t VALUES ($1, 'c'), (1, 'again')", 3)
        with self.assertRaises(asyncpg.ReadOnlySQLTransactionError):
            async with self.db.transaction(isolation="serializable", readonly=True):
                await self.db.execute("DELETE FROM t")
        with self.assertRaises(TimeoutError):
            await self.db.fetchval(ENDLESS, timeout=0.5)
        self.assertEqual((first, await self.totals()), (1, (2, 3)))

    async def test_a_cached_statement_survives_a_schema_change(self):
        await self.db.execute("INSERT INTO t VALUES (1, 'a')")
        self.assertEqual(tuple(await self.db.fetchrow("SELECT * FROM t")), (1, "a"))
        await self.db.execute("ALTER TABLE t ADD COLUMN score REAL DEFAULT 0.5")
        self.assertEqual(tuple(await self.db.fetchrow("SELECT * FROM t")), (1, "a", 0.5))

    async def test_copy_and_a_cursor(self):
        rows = [(number, f"name {number}") for number in range(3000)]
        self.assertEqual(await self.db.copy_records_to_table("t", records=rows), "COPY 3000")
        output = io.BytesIO()
        await self.db.copy_from_query(
            "SELECT * FROM t WHERE id < 2", output=output, format="csv", header=True
        )
        self.assertEqual(output.getvalue(), b"id,name\n0,name 0\n1,name 1\n")
        async with self.db.transaction():
            self.assertEqual([tuple(row) async for row in self.db.cursor("SELECT * FROM t")], rows)
            cursor = await self.db.cursor("SELECT id FROM t")
            self.assertEqual(await cursor.forward(10), 10)
            self.assertEqual((await cursor.fetchrow())["id"], 10)

    async def test_a_pool_resets_and_reuses_its_connection(self):
        sessions = set()
        async with asyncpg.create_pool(min_size=1, max_size=1, statement_cache_size=0) as pool:
            for number in range(3):
                async with pool.acquire() as db:
                    self.assertEqual(await db.fetchval("SHOW application_name"), "")
                    await db.execute("SET application_name = 'borrower'")
                    await db.execute("INSERT INTO t VALUES ($1, 'a')", number)
                    sessions.add(db.get_server_pid())
        self.assertEqual((len(sessions), await self.totals()), (1, (3, 3)))
