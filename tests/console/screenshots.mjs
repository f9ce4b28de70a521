// Pictures each page of a cluster of three that has a small shop's load on it.

import { setTimeout as sleep } from "node:timers/promises";

import { PASSWORD, launch, logIn, runInEditor, scratch, serveCluster, visit } from "./support.mjs";

const CHART_SECONDS = Number(process.env.CHART_SECONDS ?? 62);
const numbers = (count) => `(WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ${count}) SELECT i FROM n)`;
const SHOP = [
  "CREATE TABLE customers (id INTEGER PRIMARY KEY, email TEXT NOT NULL UNIQUE, country TEXT)",
  `CREATE TABLE orders (
  id INTEGER PRIMARY KEY,
  customer INTEGER NOT NULL REFERENCES customers,
  total REAL NOT NULL,
  placed TEXT DEFAULT (datetime())
)`,
  "CREATE INDEX orders_by_customer ON orders (customer)",
  `INSERT INTO customers SELECT i, 'c' || i || '@example.com', '["AU","BR","DE","IN","JP","KE"]' ->> (i % 7) FROM ${numbers(1000)}`,
  `INSERT INTO jobs (name, data, state) SELECT '["mail/receipt","invoice/render","stock/sync"]' ->> (i % 3),
     json_object('order', i), iif(i % 40 = 0, 'FAILED', i % 17 = 0, 'RUNNING', 'QUEUED') FROM ${numbers(340)}`,
  ...["analytics", "tenant-acme", "tenant-globex"].map((name) => `CREATE DATABASE "${name}"`),
];
const REPORT = `-- The best markets
SELECT country, count(*) AS orders, round(sum(total), 2) AS revenue, max(placed) AS latest
FROM orders JOIN customers ON customers.id = customer
GROUP BY country ORDER BY revenue DESC LIMIT 10;`;

/** Rises and falls, so that the charts have a shape. */
async function load(server, signal) {
  const customer = () => 1 + Math.floor(Math.random() * 1000);
  const read = () => `SELECT email FROM customers WHERE id = ${customer()}`;
  const write = () => `INSERT INTO orders (customer, total) VALUES (${customer()}, ${customer() / 8})`;
  while (!signal.aborted) {
    const size = Math.round(70 + 30 * Math.sin(Date.now() / 7000));
    await server.run([...Array.from({ length: size }, read), ...Array.from({ length: 16 }, write)]);
    await sleep(10);
  }
}

const nodes = await serveCluster(["a", "b", "c"], `--admin-password=${PASSWORD}`, `--backup=file://${scratch}/backup`);
const status = await nodes[0].json("v1/status");
const server = nodes[["a", "b", "c"].indexOf(status.shards[0].leader)];
for (const sql of SHOP) await server.run([sql]);
const stop = new AbortController();
const loading = load(server, stop.signal);

const browser = await launch();
const page = await browser.newPage({ viewport: { width: 1440, height: 730 }, deviceScaleFactor: 1.5 });
const shoot = (name) => page.screenshot({ path: `screenshots/${name}.png` });
await page.goto(server.url);
await page.getByLabel("Password").waitFor();
await shoot("login");
await logIn(page, "admin", PASSWORD);
await page.mouse.move(0, 0);
await sleep(CHART_SECONDS * 1000);
await shoot("overview");
await page.emulateMedia({ colorScheme: "dark" });
await shoot("overview-dark");
await page.emulateMedia({ colorScheme: "light" });

await server.begin(["BEGIN", "SELECT count(*) FROM orders WHERE total > 100"]);
for (const title of ["Cluster", "Databases", "SQL", "Jobs", "Sessions"]) {
  await visit(page, title);
  if (title === "SQL") await runInEditor(page, REPORT);
  if (title === "Jobs") await page.getByRole("link", { name: "Failed" }).click();
  await sleep(700);
  await shoot(title.toLowerCase());
}
await page.setViewportSize({ width: 390, height: 800 });
await visit(page, "Overview");
await shoot("narrow");

stop.abort();
await Promise.all([loading, browser.close()]);
await Promise.all(nodes.map((node) => node.kill()));
console.log(`The pictures are in ${process.cwd()}/screenshots`);
