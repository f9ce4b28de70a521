import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, rmSync } from "node:fs";
import test from "node:test";
import { createClient } from "@libsql/client";

const client = createClient({ url: process.env.HTTP_URL });
const kit = (version, ...words) =>
  execFileSync("node_modules/.bin/drizzle-kit", words, { env: { ...process.env, VERSION: version }, encoding: "utf8" });
const one = async (sql) => (await client.execute(sql)).rows[0][0];

async function assertRebuilt(version) {
  const checks = `SELECT count(*) FROM sqlite_schema WHERE sql LIKE '%id > -${version}%'`;
  assert.equal(await one(checks), 2);
  assert.equal(await one("SELECT count(*) FROM authors, posts, comments"), 1);
}

test("the first migration makes the tables", async () => {
  rmSync("migrations", { recursive: true, force: true });
  kit(1, "generate");
  kit(1, "migrate");
  await client.executeMultiple(
    "INSERT INTO authors VALUES (1); INSERT INTO posts VALUES (1, 1); INSERT INTO comments VALUES (1, 1)",
  );
});

test("migrate rebuilds tables and keeps their children", async () => {
  kit(2, "generate", "--name=rebuild");
  assert.match(readFileSync("migrations/0001_rebuild.sql", "utf8"), /DROP TABLE `posts`/);
  kit(2, "migrate");
  await assertRebuilt(2);
});

test("migrate alters columns and keeps their rows, indexes and children", async () => {
  await client.executeMultiple("INSERT INTO tags VALUES (7, 'old', '12'); INSERT INTO uses VALUES (7)");
  process.env.STRICT = "yes";
  kit(2, "generate", "--name=alter");
  assert.match(readFileSync("migrations/0002_alter.sql", "utf8"), /ALTER COLUMN "name" TO "name" text NOT NULL/);
  kit(2, "migrate");
  assert.equal(await one("SELECT typeof(weight) FROM tags JOIN uses ON tag = id"), "integer");
  assert.equal(await one("INSERT INTO tags DEFAULT VALUES RETURNING id || name"), "8new");
  await assert.rejects(client.execute("INSERT INTO tags (name) VALUES (NULL)"), /NOT NULL/);
  await assert.rejects(client.execute("INSERT INTO tags (name) VALUES ('old')"), /UNIQUE/);
});

test("push rebuilds tables too", async () => {
  kit(3, "push", "--force");
  await assertRebuilt(3);
});

// Its own migrator turns foreign keys off before BEGIN. Programs that apply the files themselves do not.
test("a generated file keeps them in the client's transaction", async () => {
  kit(4, "generate", "--name=batch");
  await client.batch(readFileSync("migrations/0003_batch.sql", "utf8").split("--> statement-breakpoint"), "write");
  await assertRebuilt(4);
});

test("and without a transaction it fails before any is lost", async () => {
  kit(5, "generate", "--name=script");
  // The file turns foreign keys on again after its first rebuild.
  await assert.rejects(client.executeMultiple(readFileSync("migrations/0004_script.sql", "utf8")), /cannot drop table/);
  assert.equal(await one("SELECT count(*) FROM authors, posts, comments"), 1);
});
