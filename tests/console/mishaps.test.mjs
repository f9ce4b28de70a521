// The console runs only what its user means, where they mean it, and tells them what became of it.

import assert from "node:assert/strict";
import { test } from "node:test";

import { ENDLESS, MARKUP, becomes, cells, open, see } from "./harness.mjs";
import { Network } from "./network.mjs";
import { PASSWORD, editorIsIdle, logIn, runInEditor, serve, serveCluster, visit } from "./support.mjs";

const ROLLED_BACK = "The transaction is gone, and was rolled back";
const TABLE = ["CREATE TABLE t(a UNIQUE)", "INSERT INTO t VALUES (1)"];

/** The editor on `app`. That and `other` have a table `t` with one row. No timeout frees a write lock. */
async function start(context, idleWriterTimeout = "1h") {
  const server = await serve(`--idle-writer-timeout=${idleWriterTimeout}`);
  const network = await Network.before(server);
  context.after(() => (network.close(), server.kill()));
  await server.run([...TABLE, "CREATE DATABASE other"]);
  await server.run(TABLE, "other");
  const page = await open(context, network);
  await visit(page, "SQL");
  return { server, network, page };
}

const button = (page, name) => page.getByRole("button", { name, exact: true });
const input = (page) => page.getByRole("textbox", { name: "SQL" });
const shoot = (page, name) => page.screenshot({ path: `screenshots/${name}.png` });
const stored = async (server, database) => (await server.run(["SELECT a FROM t ORDER BY a"], database)).join();
const never = async (page, text) => assert.equal(await page.getByText(text).count(), 0);
const isOn = (page, database) => page.locator(".bar strong").getByText(database, { exact: true }).waitFor();
const takeWriteLock = (server) => server.run(["SET lock_timeout = '15s'", "BEGIN IMMEDIATE", "ROLLBACK"]);

async function pick(page, database) {
  await page.getByLabel("Database").selectOption(database);
  await isOn(page, database);
}

async function clickRun(page) {
  await button(page, "Run").click();
  await editorIsIdle(page);
}

/** Returns while the last statement of `sql`, which has `part`, is running. */
async function startRunning(server, page, sql, part = "max(i)") {
  await input(page).fill(sql);
  await button(page, "Run").click();
  const isIt = (row) => row[5] === "active" && row[8].includes(part);
  await becomes(async () => (await server.run(["SHOW SESSIONS"])).some(isIt), true);
}

/** However often the user asks, nothing runs until they have accepted that the transaction is gone. */
async function isHeld(page, title = ROLLED_BACK) {
  await see(page, title);
  await never(page, "In a transaction");
  assert.ok(await button(page, "Run").isDisabled());
  await runInEditor(page, "INSERT INTO t VALUES ('outside')");
  await button(page, "Continue without it").click();
}

test("nothing runs in the place of a transaction that is gone", async (context) => {
  const { server, network, page } = await start(context);
  const idOfEditor = async () => (await server.run(["SHOW SESSIONS"])).find((row) => row[5].includes("transaction"))[0];
  const mishaps = {
    killed: [() => server.restart("SIGKILL")],
    stopped: [() => server.restart("SIGTERM")],
    down: [() => server.kill("SIGTERM"), () => server.restart()],
    offline: [() => (network.isDown = true), () => (network.isDown = false)],
    ended: [async () => server.run([`KILL SESSION ${await idOfEditor()}`])],
  };
  for (const [name, [mishap, repair]] of Object.entries(mishaps)) {
    await runInEditor(page, "BEGIN; DELETE FROM t");
    await see(page, "In a transaction");
    await mishap();
    await runInEditor(page, "INSERT INTO t VALUES (2)");
    await see(page, "Nothing was run");
    await shoot(page, `transaction-${name}`);
    await repair?.();
    await isHeld(page);
    await takeWriteLock(server);
    assert.equal(await stored(server), "1", name);
  }
  await runInEditor(page, "INSERT INTO t VALUES (3)");
  assert.equal(await stored(server), "1,3");
});

test("an error that ends a transaction is told from one that does not", async (context) => {
  const { server, page } = await start(context);
  await runInEditor(page, "CREATE TEMP TABLE mine AS SELECT 'kept'; BEGIN; INSERT INTO t VALUES (2), (1)");
  await see(page, /^Failed$/);
  await see(page, "In a transaction");
  await runInEditor(page, "INSERT INTO t VALUES (2); INSERT OR ROLLBACK INTO t VALUES (1); COMMIT");
  await shoot(page, "transaction-error");
  await isHeld(page);
  await runInEditor(page, "SELECT * FROM mine");
  assert.deepEqual(await cells(page), [["1", "kept"]]);
  assert.equal(await stored(server), "1");

  await runInEditor(page, "INSERT INTO t VALUES (2), (3), (1)");
  await see(page, /^Failed$/);
  await runInEditor(page, "INSERT OR FAIL INTO t VALUES (2), (3), (1)");
  assert.equal(await stored(server), "1,2,3");
  await see(page, "Failed after 2 rows changed");
});

test("a transaction that the server has timed out is shown as gone", async (context) => {
  const { server, page } = await start(context, "1s");
  await runInEditor(page, "BEGIN; DELETE FROM t");
  await takeWriteLock(server);
  await runInEditor(page, "INSERT INTO t VALUES (2)");
  await shoot(page, "transaction-timeout");
  await isHeld(page);
  await runInEditor(page, "INSERT INTO t VALUES (3)");
  assert.equal(await stored(server), "1,3");
});

test("a statement for a temporary table does not reach the table behind it after a restart", async (context) => {
  const { server, page } = await start(context);
  await runInEditor(page, "CREATE TEMP TABLE t(a)");
  await server.restart();
  await runInEditor(page, "DELETE FROM t");
  await see(page, "without the temporary tables");
  await shoot(page, "session-ended");
  assert.equal(await stored(server), "1");
});

test("Stop rolls back, frees the write lock, and says so", async (context) => {
  const { server, page } = await start(context);
  await startRunning(server, page, `BEGIN; DELETE FROM t; ${ENDLESS} SELECT max(i) FROM n; COMMIT`);
  await button(page, "Stop").click();
  await editorIsIdle(page);
  await shoot(page, "stop");
  await takeWriteLock(server);
  await isHeld(page);

  await startRunning(server, page, `${ENDLESS} INSERT INTO t SELECT max(i) FROM n`);
  await button(page, "Stop").click();
  await see(page, "Stopped. The statement changed nothing");
  await takeWriteLock(server);
  assert.equal(await stored(server), "1");
});

test("a statement that finishes ahead of Stop is shown as done, and is the last", async (context) => {
  const { server, network, page } = await start(context);
  const reply = new Promise((resolve) => network.onReplyTo("COMMIT", (...both) => resolve(both)));
  await input(page).fill("BEGIN; INSERT INTO t VALUES (2); COMMIT; DELETE FROM t");
  await button(page, "Run").click();
  const [response, body] = await reply;
  await button(page, "Stop").click();
  response.end(body);
  await see(page, "Stopped before it ran");
  await editorIsIdle(page);
  await never(page, "rolled back");
  assert.equal(await stored(server), "1,2");
});

test("a write whose reply is lost may have committed, and runs once", async (context) => {
  const { server, network, page } = await start(context);
  await server.run(["CREATE TABLE log(a)"]);
  const firstLine = (body) => body.subarray(0, body.indexOf("\n") + 1);
  const mishaps = [
    undefined,
    (response) => response.writeHead(504).end(),
    (response, body) => response.end(firstLine(body)),
    (response, body) => response.write(body.subarray(0, 90), () => response.destroy()),
    (response) => server.restart().then(() => response.destroy()),
  ];
  for (const [index, mishap] of mishaps.entries()) {
    network.onReplyTo("INTO log", mishap);
    await runInEditor(page, "INSERT INTO log VALUES (1); DELETE FROM t");
    await see(page, "May have committed; 1 statement after it did not run");
    await never(page, /failed|nothing was run/i);
    assert.deepEqual(await server.run(["SELECT count(*) FROM log"]), [[String(index + 1)]]);
  }
  await shoot(page, "reply-lost");

  network.onReplyTo("COMMIT");
  await runInEditor(page, "BEGIN; INSERT INTO t VALUES (2); COMMIT");
  await shoot(page, "commit-lost");
  await isHeld(page, "The transaction is gone, and may have committed");
  for (const part of ["BEGIN", "DELETE"]) {
    network.onReplyTo(part);
    await runInEditor(page, "BEGIN IMMEDIATE; DELETE FROM t; COMMIT");
    await see(page, "No reply");
    await isHeld(page);
    await takeWriteLock(server);
  }
  assert.equal(await stored(server), "1,2");

  await server.kill();
  await runInEditor(page, "DELETE FROM t");
  await see(page, "Nothing was run");
});

test("a write whose rows are cut short has committed whole", async (context) => {
  const { server, page } = await start(context);
  await runInEditor(page, `INSERT INTO t ${ENDLESS} SELECT -i FROM n LIMIT 200000 RETURNING a`);
  await see(page, "The first 1,000 rows");
  assert.deepEqual(await server.run(["SELECT count(*) FROM t"]), [["200001"]]);
  await runInEditor(page, "BEGIN; DELETE FROM t RETURNING a; INSERT INTO t VALUES (2); ROLLBACK");
  await see(page, "1 row changed");
  assert.deepEqual(await server.run(["SELECT count(*) FROM t"]), [["200001"]]);
});

test("each database has its own text, and Query runs only its own", async (context) => {
  const { server, network, page } = await start(context);
  await input(page).fill("DELETE FROM t;");
  for (const database of ["other", "app"]) {
    await page.goto(`${network.url}#databases?name=${database}`);
    await page.getByRole("link", { name: "Query" }).click();
    await isOn(page, database);
    await input(page).click();
    await clickRun(page);
    assert.deepEqual(await cells(page), [["1", "1"]]);
    assert.equal(await stored(server, database), "1");
  }
  await shoot(page, "earlier-text");
  await button(page, "Bring back earlier text").click();
  await pick(page, "other");
  assert.equal(await input(page).inputValue(), 'SELECT * FROM "t" LIMIT 100;');
  await pick(page, "app");
  assert.equal(await input(page).inputValue(), "DELETE FROM t;");
  await pick(page, "other");
  await page.reload();
  await isOn(page, "other");
});

test("a link for another database waits for the open transaction", async (context) => {
  const { server, network, page } = await start(context);
  const script = "BEGIN; INSERT INTO t VALUES (2)";
  const follow = () => page.goto(`${network.url}#sql?database=other&sql=DELETE+FROM+t`);
  await runInEditor(page, script);
  await follow();
  await button(page, "Cancel").click();
  await see(page, "In a transaction");
  assert.equal(await page.getByLabel("Database").inputValue(), "app");
  assert.equal(await input(page).inputValue(), script);

  await follow();
  await button(page, "Change").click();
  await isOn(page, "other");
  await takeWriteLock(server);
  await pick(page, "app");
  await isHeld(page);
  assert.deepEqual([await stored(server), await stored(server, "other")], ["1", "1"]);
});

test("a reload asks first, and then frees the write lock", async (context) => {
  const { server, page } = await start(context);
  await startRunning(server, page, `BEGIN; DELETE FROM t; ${ENDLESS} SELECT max(i) FROM n`);
  const asked = [];
  page.on("dialog", (dialog) => (asked.push(dialog.type()), dialog.accept()));
  await page.reload();
  assert.deepEqual(asked, ["beforeunload"]);
  await takeWriteLock(server);
  assert.equal(await stored(server), "1");
});

test("a database that is dropped, missing or not named is never replaced by another", async (context) => {
  const { server, network, page } = await start(context);
  const hasNoEditor = async () => assert.equal(await button(page, "Run").count(), 0);
  await pick(page, "other");
  await runInEditor(page, "SELECT 1");
  await server.run(["DROP DATABASE other"]);
  await server.run(["CREATE DATABASE other"]);
  await server.run(TABLE, "other");
  await runInEditor(page, "DELETE FROM t");
  await see(page, "dropped");
  await shoot(page, "dropped-under-editor");
  assert.equal(await stored(server, "other"), "1");

  await server.run(["DROP DATABASE other"]);
  await visit(page, "Jobs");
  await visit(page, "SQL");
  await see(page, "There is no database other");
  await see(page, "DELETE FROM t");
  await hasNoEditor();
  await shoot(page, "dropped");
  await pick(page, "app");
  assert.equal(await input(page).inputValue(), "");

  const markup = encodeURIComponent(MARKUP);
  for (const address of [`databases?name=${markup}`, `sql?database=${markup}&sql=${markup}`]) {
    await visit(page, "Jobs");
    await page.goto(`${network.url}#${address}`);
    await see(page, `There is no database ${MARKUP}`);
    await hasNoEditor();
    assert.equal(await page.locator("main").locator("img, b, details").count(), 0);
  }
  await page.goto(`${network.url}#sql?sql=DELETE FROM t WHERE a = 1 /* ? */ AND 0`);
  await see(page, "This link names no database");
  await hasNoEditor();
  await shoot(page, "link-without-database");
  await pick(page, "app");
  await clickRun(page);
  await see(page, "Done");
  assert.equal(await stored(server), "1");
});

test("a double click, a held key and a comment run nothing more", async (context) => {
  const { server, page } = await start(context);
  await input(page).fill("INSERT INTO t SELECT max(a) + 1 FROM t; -- not\u2028DELETE FROM t");
  await see(page, "runs 1 statement on app");
  await clickRun(page);
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  await editorIsIdle(page);
  assert.equal(await stored(server), "1,2");

  await input(page).focus();
  await page.keyboard.down("Control");
  for (let repeat = 0; repeat < 3; repeat += 1) {
    await page.keyboard.down("Enter");
    await editorIsIdle(page);
  }
  await page.keyboard.up("Enter");
  await page.keyboard.up("Control");
  assert.equal(await stored(server), "1,2,3");

  await input(page).evaluate((element) => element.setSelectionRange(14, 38));
  await see(page, "runs the selection, 1 statement, on app");
  await runInEditor(page, "DELETE FROM t\0 WHERE 0");
  assert.equal(await stored(server), "1,2,3");
});

test("a session that is ended after a restart is not another client's", async (context) => {
  const { server, network, page } = await start(context);
  const others = async () => (await server.run(["SHOW SESSIONS"])).filter((row) => row[8] === "SELECT ?").length;
  await server.begin(["SELECT 1"]);
  await visit(page, "Sessions");
  await button(page, "End").click();
  await shoot(page, "end-session");
  await server.restart();
  for (let count = 0; count < 30; count += 1) await server.begin(["SELECT 1"]);
  await button(page, "End session").click();
  await see(page, "No session was ended");
  await shoot(page, "end-session-late");
  assert.equal(await others(), 30);

  network.onReplyTo("KILL SESSION");
  await page.getByRole("row", { name: "SELECT ?" }).first().getByRole("button", { name: "End" }).click();
  await button(page, "End session").click();
  await see(page, "may have been ended");
  await becomes(others, 29);
});

test("Retry queues the failure that was listed, and tells what became of it", async (context) => {
  const { server, network, page } = await start(context);
  const add = (id) => `INSERT INTO jobs (jobID, name, state, lastRun) VALUES (${id}, 'job/${id}', 'FAILED', '2020-01-01')`;
  await server.run([1, 2, 3, 4, 5].map(add));
  const queued = async () => (await server.run(["SELECT jobID FROM jobs WHERE state = 'QUEUED' ORDER BY 1"])).join();
  const retry = (id) => page.getByRole("row", { name: `job/${id}` }).getByRole("button", { name: "Retry" });
  await page.goto(`${network.url}#jobs?state=FAILED`);
  await retry(5).click();
  await see(page, "Job 5 is queued again");
  // The second half of a double click, on the row that has moved up.
  await retry(4).hover();
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });

  await server.run(["UPDATE jobs SET lastRun = '2020-01-02' WHERE jobID = 3"]);
  await retry(3).click();
  await see(page, "Job 3 has changed since it was listed");
  network.onReplyTo("UPDATE jobs");
  await retry(2).click();
  await see(page, "Job 2 may have been queued again");
  await shoot(page, "retry-lost");
  network.onReplyTo("UPDATE jobs", (response, body) => ((network.isDown = true), response.end(body)));
  await retry(1).click();
  await see(page, "Job 1 is queued again");
  await see(page, "The list may be old");
  assert.equal(await queued(), "1,2,5");
});

test("the next user gets neither the text nor the transaction of the last", async (context) => {
  const server = await serve(`--admin-password=${PASSWORD}`);
  context.after(() => server.kill());
  await server.run([...TABLE, "CREATE USER ann PASSWORD 'pw'", "GRANT WRITE ON DATABASE app TO ann"]);
  const page = await open(context, server);
  await logIn(page, "ann", "pw");
  await visit(page, "SQL");
  await runInEditor(page, "BEGIN; SELECT * FROM t");
  await server.run(["DROP USER ann"]);
  await see(page, "log in again");
  await logIn(page, "admin", PASSWORD);
  await isOn(page, "app");
  assert.equal(await input(page).inputValue(), "");
  await never(page, "transaction");
});

test("on a follower, Stop frees the leader's write lock, and a lost leader takes the transaction", async (context) => {
  const names = ["a", "b", "c"];
  const nodes = await serveCluster(names, "--idle-writer-timeout=1h");
  context.after(() => Promise.all(nodes.map((node) => node.kill())));
  await nodes[0].run(TABLE);
  const leader = nodes[names.indexOf((await nodes[0].json("v1/status")).shards[0].leader)];
  const follower = nodes.find((node) => node !== leader);
  const page = await open(context, follower);
  await visit(page, "SQL");
  await startRunning(leader, page, `BEGIN; DELETE FROM t; ${ENDLESS} SELECT max(i) FROM n`);
  await button(page, "Stop").click();
  await isHeld(page);
  await takeWriteLock(leader);

  await runInEditor(page, "INSERT OR FAIL INTO t VALUES (2), (1)");
  await see(page, "Failed after 1 row changed");
  await runInEditor(page, "BEGIN; DELETE FROM t");
  await leader.kill();
  await runInEditor(page, "INSERT INTO t VALUES (3)");
  await shoot(page, "leader-lost");
  await isHeld(page);
  assert.equal(await stored(follower), "1,2");
});
