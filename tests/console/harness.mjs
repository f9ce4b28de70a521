// What the test files share: a browser, pages that watch for faults, and ways to wait for what they show.

import assert from "node:assert/strict";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { launch, serve } from "./support.mjs";

export const ENDLESS = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)";
export const MARKUP = `<img src=x onerror="document.title=1"><b>&amp;'`;

export const browser = await launch();
after(() => browser.close());

/** The test fails if the page throws, breaks its policy, or asks anything of another origin. */
export async function open(context, server) {
  const page = await browser.newPage();
  page.setDefaultTimeout(20_000);
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(server.url) || faults.push(request.url()));
  context.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(server.url);
  return page;
}

export async function start(context, ...flags) {
  const server = await serve(...flags);
  context.after(() => server.kill());
  return { server, page: await open(context, server) };
}

export const see = (scope, text) => scope.getByText(text).first().waitFor();
export const region = (page, name) => page.getByRole("region", { name, exact: true });
export const cells = (scope) =>
  scope.locator("tbody tr").evaluateAll((rows) => rows.map((row) => Array.from(row.cells, (cell) => cell.textContent)));

/** Waits for `look` to give `expected`. */
export async function becomes(look, expected) {
  for (const deadline = Date.now() + 20_000; ; await sleep(50)) {
    try {
      return assert.deepEqual(await look(), expected);
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}
