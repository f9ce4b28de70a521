import assert from "node:assert/strict";
import test from "node:test";
import { createClient } from "@libsql/client";

const url = process.env.HTTP_URL;
const client = createClient({ url, intMode: "bigint" });
const column = async (sql, on = client) => (await on.execute(sql)).rows.map((row) => row[0]);

test("every type there and back", async () => {
  const values = [null, 2n ** 63n - 1n, -(2n ** 63n), 0.1, 1, "é\0\u{1f600}", ""];
  const blobs = [new Uint8Array([0, 255]), new Uint8Array()];
  for (const value of [...values, ...blobs.map((blob) => blob.buffer)]) {
    const { rows } = await client.execute({ sql: "SELECT ?", args: [value] });
    assert.deepEqual(rows[0][0], value);
  }
  assert.deepEqual(await column("VALUES (2e400), (-2e400)"), [Infinity, -Infinity]);
});

test("named parameters", async () => {
  const sql = "SELECT :lo || @hi || $mid || :lo";
  const { rows } = await client.execute({ sql, args: { mid: "2", hi: "3", lo: "1" } });
  assert.equal(rows[0][0], "1321");
  await assert.rejects(client.execute({ sql, args: { mid: "2" } }), { code: "ARGS_INVALID" });
});

test("a batch is whole or nothing", async () => {
  await client.executeMultiple("CREATE TABLE b(x UNIQUE); INSERT INTO b VALUES (1)");
  const insert = (x) => ({ sql: "INSERT INTO b VALUES (?)", args: [x] });
  await assert.rejects(client.batch([insert(2n), insert(1n)], "write"), { code: "SQLITE_CONSTRAINT" });
  await assert.rejects(client.batch([insert(2n)], "read"), { code: "SQLITE_READONLY" });
  const [result] = await client.batch([insert(3n), insert(4n)], "write");
  assert.deepEqual([result.rowsAffected, result.lastInsertRowid], [1, 2n]);
  assert.deepEqual(await column("SELECT x FROM b"), [1n, 3n, 4n]);
});

test("interactive transactions queue", async () => {
  await client.executeMultiple("CREATE TABLE counter(n); INSERT INTO counter VALUES (0)");
  const increment = async (ending) => {
    const transaction = await client.transaction("write");
    const [n] = await column("SELECT n FROM counter", transaction);
    await transaction.execute({ sql: "UPDATE counter SET n = ?", args: [n + 1n] });
    await transaction[ending]();
  };
  await Promise.all(["rollback", ...Array(10).fill("commit")].map(increment));
  assert.deepEqual(await column("SELECT n FROM counter"), [10n]);
});

test("a large result, and an error at its end", async () => {
  const many = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 50000) SELECT i FROM n";
  assert.equal((await column(many)).length, 50000);
  const late = `${many} WHERE abs(-9223372036854775807 - (i = 50000))`;
  await assert.rejects(client.execute(late), /integer overflow/);
});

test("another database", async () => {
  const other = createClient({ url: `${url}/db/other/` });
  await assert.rejects(other.execute("SELECT 1"), /CREATE DATABASE/);
  await client.execute("CREATE DATABASE other");
  assert.deepEqual(await column("SELECT count(*) FROM sqlite_schema", other), [0]);
});
