// The console, used as a person would use it.

import assert from "node:assert/strict";
import { test } from "node:test";

import { ENDLESS, MARKUP, becomes, browser, cells, open, region, see, start } from "./harness.mjs";
import { PASSWORD, logIn, runInEditor, serveCluster, visit } from "./support.mjs";

test("the charts follow the load, and a lost server is announced", async (context) => {
  const { server, page } = await start(context);
  const value = (chart, name) => region(page, chart).locator(".legend div", { hasText: name }).locator("dd").innerText();
  await becomes(() => value("Throughput", "Reads"), "0");
  await see(region(page, "Backup lag"), "No backup is kept");
  await server.run(["CREATE TABLE t(a)"]);
  await becomes(async () => {
    await server.run(["SELECT 1", "SELECT 2", "INSERT INTO t VALUES (1)"]);
    const [reads, writes] = [await value("Throughput", "Reads"), await value("Throughput", "Writes")];
    return writes > 0 && Math.round(reads / writes);
  }, 2);
  assert.match(await value("Log sync", "Median"), /^[\d.]+ [µm]?s$/);
  const line = await region(page, "Throughput").locator(".series-0 polyline").last().boundingBox();
  assert.ok(line.height > 20, "the line has risen");

  // With nothing else running, the tail is near the top of this statement's bucket, which is 500 ms or more.
  await becomes(() => value("Statement latency", "Median"), "–");
  await assert.rejects(server.run(["SET statement_timeout = '260ms'", `${ENDLESS} SELECT max(i) FROM n`]));
  await becomes(async () => /^([49]9\d ms|[\d.]+ s)$/.test(await value("Statement latency", "99th")), true);

  await server.kill();
  await see(page, "The server does not answer");
});

test("the editor runs scripts, and shows each value as it is", async (context) => {
  const { server, page } = await start(context);
  await visit(page, "SQL");
  await runInEditor(page, `
    CREATE TABLE t(a); CREATE TABLE seen(a); -- not; here
    CREATE TRIGGER copy AFTER INSERT ON t BEGIN INSERT INTO seen SELECT CASE WHEN 1 THEN new.a END; END;;
    INSERT INTO t VALUES (9007199254740993), (2.0), (NULL), (x'00ff'), ('it''s; é'), (1e999);
    SELECT a FROM seen`);
  await see(page, "6 rows changed");
  const values = ["9007199254740993", "2.0", "NULL", "x'00ff'", "it's; é", "Infinity"];
  assert.deepEqual((await cells(page)).map((row) => row[1]), values);

  await runInEditor(page, "SELECT * FROM missing; DELETE FROM t");
  await see(page, "no such table: missing");
  await see(page, "1 statement after it did not run");

  await runInEditor(page, "BEGIN; DELETE FROM t");
  await see(page, "In a transaction");
  await visit(page, "Databases");
  await visit(page, "SQL");
  await runInEditor(page, "SELECT count(*) FROM t; ROLLBACK");
  assert.deepEqual(await cells(page), [["1", "0"]]);
  assert.equal(await page.getByText("In a transaction").count(), 0);
  assert.deepEqual(await server.run(["SELECT count(*) FROM t"]), [["6"]]);
});

test("an endless result is cut short, and an endless statement can be stopped", async (context) => {
  const { server, page } = await start(context);
  await visit(page, "SQL");
  await runInEditor(page, `CREATE TEMP TABLE mine AS SELECT 'kept'; ${ENDLESS} SELECT i FROM n; SELECT * FROM mine`);
  await see(page, "The first 1,000 rows");
  assert.deepEqual((await cells(page)).slice(999), [["1000", "1000"], ["1", "kept"]]);

  const running = async () => (await server.run(["SHOW SESSIONS"])).filter((row) => row[5] === "active").length - 1;
  await page.getByRole("textbox", { name: "SQL" }).fill(`${ENDLESS} SELECT max(i) FROM n`);
  await page.getByRole("button", { name: "Run" }).click();
  await becomes(running, 1);
  await page.getByRole("button", { name: "Stop" }).click();
  await see(page, "Stopped.");
  await becomes(running, 0);
  await runInEditor(page, "SELECT 7");
  assert.deepEqual(await cells(page), [["1", "7"]]);
});

test("stored text stays text on every page, and a link runs nothing", async (context) => {
  const { server, page } = await start(context);
  const [name, text] = [`"${MARKUP.replaceAll('"', '""')}"`, `'${MARKUP.replaceAll("'", "''")}'`];
  await server.run([`CREATE TABLE ${name} (${name} DEFAULT ${text})`, `INSERT INTO ${name} DEFAULT VALUES`]);
  await server.run([`INSERT INTO jobs (name, data) VALUES (${text}, json_object('a', ${text} || ${text}))`]);
  await server.begin([`SELECT * FROM ${name}`]);
  const isInert = async () => assert.equal(await page.locator("main, dialog").locator("img, b").count(), 0);

  await visit(page, "Databases");
  const table = page.locator("details", { hasText: MARKUP });
  await becomes(() => cells(table), [[MARKUP, "", text, ""]]);
  await isInert();
  await table.getByRole("link", { name: "Query" }).click();
  await page.getByRole("button", { name: "Run" }).click();
  await becomes(() => cells(page), [["1", MARKUP]]);
  await isInert();
  await visit(page, "Jobs");
  await see(page, MARKUP);
  await page.locator(".excerpt").click();
  assert.deepEqual(JSON.parse(await page.locator("dialog pre").textContent()), { a: MARKUP + MARKUP });
  await isInert();
  await page.keyboard.press("Escape");
  await visit(page, "Sessions");
  await see(page, name);
  await isInert();

  await page.goto(`${server.url}#sql?database=app&sql=DELETE+FROM+jobs`);
  await see(page.locator(".editor"), "DELETE");
  assert.deepEqual(await server.run(["SELECT count(*) FROM jobs"]), [["1"]]);

  const bare = await browser.newPage();
  await bare.goto(server.url);
  await assert.rejects(bare.evaluate(() => (document.body.innerHTML = "<b>")), /TrustedHTML/);
  await bare.close();
});

test("jobs are listed by state, and only one that is still failed is retried", async (context) => {
  const { server, page } = await start(context, "--jobs-database=queue");
  await server.run(["CREATE DATABASE queue"]);
  await visit(page, "Jobs");
  await see(page, "No jobs yet");
  const run = (...statements) => server.run(statements, "queue");
  await run(`INSERT INTO jobs (name) ${ENDLESS} SELECT 'waiting/' || i FROM n LIMIT 60`);
  await run(`INSERT INTO jobs (jobID, name, state, retryAfter, data) VALUES
    (9007199254740993, 'worn out', 'FAILED', '+1 HOUR', '{"retryAfterCount":10,"to":"ann"}'),
    (100, 'taken meanwhile', 'FAILED', '', '{}')`);
  await page.getByRole("button", { name: "Refresh" }).click();
  await see(page, "waiting/60");
  await page.getByRole("link", { name: "Older" }).click();
  await becomes(async () => (await cells(page)).length, 10);

  await page.getByRole("link", { name: "Failed 2" }).click();
  const retry = (name) => page.getByRole("row", { name }).getByRole("button", { name: "Retry" }).click();
  await retry("worn out");
  await see(page, "Job 9007199254740993 is queued again");
  await page.getByRole("link", { name: "Queued 61" }).waitFor();
  const job = await server.json("v1/jobs/GetJob", { name: "worn out" });
  assert.deepEqual([job.jobID, job.data.to], ["9007199254740993", "ann"]);

  await run("UPDATE jobs SET state = 'RUNNING' WHERE jobID = 100");
  await retry("taken meanwhile");
  await see(page, "has changed since it was listed");
  assert.deepEqual(await run("SELECT state FROM jobs WHERE jobID = 100"), [["RUNNING"]]);
});

test("a session that holds the writers up can be ended", async (context) => {
  const { server, page } = await start(context, "--idle-writer-timeout=1h");
  await server.begin(["BEGIN", "CREATE TABLE held(a DEFAULT 'secret')"]);
  await visit(page, "Sessions");
  await see(page, "CREATE TABLE held(a DEFAULT ?)");
  await page.getByRole("row", { name: "idle in transaction" }).getByRole("button", { name: "End" }).click();
  await page.getByRole("button", { name: "End session" }).click();
  await see(page, "No other sessions");
  await server.run(["CREATE TABLE held(b)"]);
});

test("a user sees and does only what was granted, for as long as the login holds", async (context) => {
  const { server, page } = await start(context, `--admin-password=${PASSWORD}`);
  const setUp = ["CREATE DATABASE hidden", "CREATE USER ann PASSWORD 'pw'", "GRANT READ ON DATABASE app TO ann"];
  await server.run([...setUp, "INSERT INTO jobs (name, state) VALUES ('broken', 'FAILED')"]);
  await server.begin(["SELECT 1"]);
  const listed = () => page.getByRole("navigation", { name: "Databases" }).getByRole("link").allTextContents();

  await logIn(page, "ann", "wrong");
  await see(page, "The user, password or token is wrong");
  await logIn(page, "ann", "pw");
  await visit(page, "Databases");
  await see(page, "read only");
  assert.deepEqual(await listed(), ["app"]);
  await visit(page, "Sessions");
  await see(page, "No other sessions");
  await visit(page, "Jobs");
  await page.getByRole("link", { name: "Failed 1" }).click();
  await see(page, "broken");
  assert.equal(await page.getByRole("button", { name: "Retry" }).count(), 0);
  await visit(page, "SQL");
  await runInEditor(page, "DELETE FROM jobs");
  await see(page, "permission denied");

  await server.run(["REVOKE READ ON DATABASE app FROM ann"]);
  await visit(page, "Databases");
  await see(page, "No database to use");
  await server.run(["DROP USER ann"]);
  await see(page, "log in again");
  await logIn(page, "admin", PASSWORD);
  await becomes(listed, ["app", "hidden"]);
  assert.equal(await page.evaluate(() => localStorage.length + sessionStorage.length + document.cookie.length), 0);

  await page.getByRole("button", { name: "Log out" }).click();
  const token = (await server.run(["CREATE TOKEN FOR admin"]))[0].at(-1);
  await logIn(page, "", token);
  await becomes(listed, ["app", "hidden"]);
});

test("a cluster's nodes and shards are shown, and so is the loss of a node", async (context) => {
  const names = ["a", "b", "c"];
  const nodes = await serveCluster(names);
  context.after(() => Promise.all(nodes.map((node) => node.kill())));
  const [{ leader }] = (await nodes[0].json("v1/status")).shards;
  const lost = names.find((name) => name !== leader);
  const page = await open(context, nodes[names.indexOf(leader)]);
  const states = async () => (await cells(region(page, "Nodes"))).map((row) => row[1]);
  const shard = async () => (await cells(region(page, "Shards")))[0]?.slice(0, 3);
  await visit(page, "Cluster");
  await becomes(states, ["up", "up", "up"]);
  await becomes(shard, ["0", "healthy", leader]);

  await nodes[names.indexOf(lost)].kill();
  await becomes(states, names.map((name) => (name === lost ? "down" : "up")));
  await becomes(shard, ["0", "degraded", leader]);
  await visit(page, "Overview");
  await see(page, `No word from node ${lost}`);
});

test("a node that votes on any shard is shown as a voter", async (context) => {
  const nodes = await serveCluster(["a", "b", "c", "d"], "--shards=8");
  context.after(() => Promise.all(nodes.map((node) => node.kill())));
  const page = await open(context, nodes[0]);
  await visit(page, "Cluster");
  const rolesAndShardsLed = async () => (await cells(region(page, "Nodes"))).map((row) => [row[2], row[5]]);
  await becomes(rolesAndShardsLed, Array(4).fill(["voter", "2"]));
});
