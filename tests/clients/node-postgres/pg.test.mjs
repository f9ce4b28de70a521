// node-postgres: sends parameters as text with no type, and a Buffer as binary with no type.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import pg from "pg";
import Cursor from "pg-cursor";

const db = new pg.Client();
await db.connect();
after(() => db.end());
beforeEach(() => db.query("DROP TABLE IF EXISTS t; CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)"));

const rows = async (text, values) => (await db.query({ text, values, rowMode: "array" })).rows;

test("every type there and back", async () => {
  for (const [declared, value] of [
    ["BOOLEAN", true],
    ["SMALLINT", -32768],
    ["INT4", 2147483647],
    ["INTEGER", "9223372036854775807"],
    ["REAL", 0.1 + 0.2],
    ["REAL", Infinity],
    ["NUMERIC", "-12345.678"],
    ["TEXT", "007 naïve"],
    ["BLOB", Buffer.from([0, 255, 65])],
    ["", Buffer.from([0, 255, 65])],
    ["DATE", new Date(2026, 0, 31)],
    ["TIMESTAMP", new Date(2026, 0, 31, 23, 0, 0, 120)],
    ["TIMESTAMPTZ", new Date(2026, 6, 31, 23, 0, 0, 120)],
    ["UUID", "00112233-4455-6677-8899-aabbccddeeff"],
    ["JSON", { a: [1, null] }],
    ["JSONB", { a: "é" }],
  ]) {
    await db.query(`DROP TABLE IF EXISTS v; CREATE TABLE v(v ${declared})`);
    await db.query("INSERT INTO v VALUES ($1), ($2)", [value, null]);
    assert.deepEqual(await rows("SELECT v FROM v WHERE v = $1 OR v IS NULL", [value]), [[value], [null]]);
  }
});

test("parameters go by number, and numbers compare as numbers", async () => {
  assert.deepEqual(await rows("SELECT $2, $1", ["x", "007"]), [["007", "x"]]);
  await db.query("INSERT INTO t VALUES ($2, $1), ($3, $1)", ["a", 1, 2]);
  assert.deepEqual(await rows("SELECT count(*), sum(id) FROM t HAVING count(*) > $1", [0]), [["2", "3"]]);
  assert.deepEqual(await rows("SELECT id::int4 FROM t WHERE id + 0 = $1", [2]), [[2]]);
});

test("transactions and errors", async () => {
  const insert = (id) => db.query({ name: "insert", text: "INSERT INTO t VALUES ($1, 'a')", values: [id] });
  await db.query("BEGIN");
  assert.equal((await insert(1)).rowCount, 1);
  await db.query("COMMIT");
  await db.query("BEGIN");
  await insert(2);
  await assert.rejects(insert(1), { code: "23505" });
  await assert.rejects(insert(3), { code: "25P02" });
  await db.query("ROLLBACK");
  assert.deepEqual(await rows("SELECT id FROM t"), [["1"]]);
});

test("a cursor reads in pieces", async () => {
  await db.query("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')");
  const cursor = db.query(new Cursor("SELECT name FROM t WHERE id > $1", [0], { rowMode: "array" }));
  assert.deepEqual([await cursor.read(2), await cursor.read(2)], [[["a"], ["b"]], [["c"]]]);
  await cursor.close();
});

test("a pool shares a few connections among many queries", async () => {
  const pool = new pg.Pool({ max: 3 });
  await Promise.all(Array.from({ length: 50 }, (_, id) => pool.query("INSERT INTO t VALUES ($1, 'a')", [id])));
  assert.equal(pool.totalCount, 3);
  await pool.end();
  assert.deepEqual(await rows("SELECT count(*), sum(id) FROM t"), [["50", "1225"]]);
});
