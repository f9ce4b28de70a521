// postgres.js: reads the array types from pg_type as it connects, and serializes by the described parameter types.
import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { after, beforeEach, test } from "node:test";
import postgres from "postgres";

const sql = postgres({ onnotice() {} });
after(() => sql.end());
beforeEach(async () => {
  await sql`DROP TABLE IF EXISTS users`;
  await sql`CREATE TABLE users (
    id serial PRIMARY KEY, name text NOT NULL UNIQUE, admin boolean DEFAULT false, balance numeric(10, 2),
    seen timestamptz, profile jsonb, photo bytea, tags text[])`;
  await sql`INSERT INTO users ${sql([{ name: "Ada" }, { name: "Bo" }, { name: "Cy" }])}`;
});

const names = async (query) => (await query).map((row) => row.name);

test("a row comes back as it went", async () => {
  const user = {
    name: "it's \\ naïve",
    admin: true,
    balance: "19.90",
    seen: new Date("2026-07-31T23:00:00.120Z"),
    profile: { a: [1, null] },
    photo: Buffer.from([0, 255]),
    tags: ["a,b", 'c"'],
  };
  const [inserted] = await sql`INSERT INTO users ${sql(user)} RETURNING *`;
  // An integer column has 64 bits, which JavaScript's drivers give as a string.
  assert.deepEqual(inserted, { id: "4", ...user });
  assert.deepEqual([...(await sql`SELECT * FROM users WHERE admin AND seen = ${user.seen}`)], [inserted]);
});

test("lists, arrays and fragments", async () => {
  assert.deepEqual(await names(sql`SELECT name FROM users WHERE id IN ${sql([1, 3])} ORDER BY id`), ["Ada", "Cy"]);
  assert.deepEqual(await names(sql`SELECT name FROM users WHERE id = ANY(${[2, 9]})`), ["Bo"]);
  assert.deepEqual(await names(sql`SELECT name FROM users WHERE name <> ALL(${sql.array(["Ada", "Bo"])})`), ["Cy"]);
  assert.deepEqual(await names(sql`SELECT ${sql("name")} FROM ${sql("public.users")} ${sql`WHERE name ILIKE ${"a%"}`}`), ["Ada"]);
  assert.equal((await sql`UPDATE users SET ${sql({ admin: true, balance: 1.005 })} WHERE id > ${1}`).count, 2);
  const [summary] = await sql`SELECT sum(balance) AS sum, EXISTS (SELECT 1 FROM users WHERE id > 9) AS more FROM users`;
  assert.deepEqual(summary, { sum: "2.02", more: false });
});

test("transactions, savepoints and the fields of an error", async () => {
  const violation = { code: "23505", schema_name: "public", table_name: "users", constraint_name: "users_name_key" };
  await sql.begin(async (sql) => {
    await sql`DELETE FROM users WHERE id > 1`;
    await assert.rejects(sql.savepoint((sql) => sql`INSERT INTO users (name) VALUES (${"Ada"})`), violation);
  });
  const undone = sql.begin((sql) => [sql`DELETE FROM users`, sql`INSERT INTO users (name) VALUES (${null})`]);
  await assert.rejects(undone, { code: "23502", column_name: "name" });
  assert.deepEqual(await names(sql`SELECT name FROM users`), ["Ada"]);
});

test("many queries at once, and a cursor", async () => {
  await Promise.all(Array.from({ length: 47 }, (_, n) => sql`INSERT INTO users (name) VALUES (${`n${n}`})`));
  const sizes = [];
  for await (const rows of sql`SELECT id FROM users`.cursor(20)) sizes.push(rows.length);
  assert.deepEqual(sizes, [20, 20, 10]);
});

test("COPY in both directions", async () => {
  await pipeline(Readable.from(["Di\t1.5\n"]), await sql`COPY users (name, balance) FROM STDIN`.writable());
  const dump = await sql`COPY (SELECT id, name, balance FROM users WHERE id > 3) TO STDOUT`.readable();
  assert.equal(await text(dump), "4\tDi\t1.50\n");
});
