// Real servers on ports of their own choosing, and a browser.

import { spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { chromium } from "playwright-core";

export const PASSWORD = "pässword: of admin";

export const scratch = mkdtempSync(join(tmpdir(), "dolerite-console-"));
const children = [];
process.on("exit", () => {
  children.forEach((child) => child.kill("SIGKILL"));
  rmSync(scratch, { recursive: true, maxRetries: 5 });
});
["SIGINT", "SIGTERM"].forEach((signal) => process.on(signal, () => process.exit(1)));

export function launch() {
  const args = ["--disable-gpu", "--disable-quic"];
  return chromium.launch({ executablePath: process.env.CHROMIUM, args });
}

export async function serve(...flags) {
  const data = mkdtempSync(join(scratch, "data-"));
  return new Server(await spawnServer(data, "127.0.0.1:0", flags), data, flags);
}

async function spawnServer(data, address, flags) {
  const ports = [`--http=${address}`, "--pg=off", "--redis=off", "--bedrock=off"];
  const all = ["serve", `--data=${data}`, "--log-level=error", ...ports, ...flags];
  const child = spawn(process.env.DOLERITE, all, { stdio: ["ignore", "pipe", "inherit"] });
  children.push(child);
  for await (const line of createInterface(child.stdout)) {
    const url = line.match(/^ {2}console (.+)/)?.[1];
    if (url) return { child, url };
  }
  throw new Error("the server did not start");
}

/** The first three found it. Each node has a loopback address of its own, so its peer port is free. */
export async function serveCluster(names, ...flags) {
  const peers = names.map(() => `127.${[0, 0, 0].map(() => randomInt(2, 255)).join(".")}:7433`);
  const founders = `--join=${peers.slice(0, 3)}`;
  const shared = [founders, "--cluster-secret=only for these tests", ...flags];
  const start = (name, index) => serve(`--node=${name}`, `--peer=${peers[index]}`, ...shared);
  const nodes = await Promise.all(names.map(start));
  for (const { url } of nodes) {
    while (!(await fetch(`${url}health`)).ok) await sleep(50);
  }
  return nodes;
}

class Server {
  headers = {
    Authorization: `Basic ${Buffer.from(`admin:${PASSWORD}`).toString("base64")}`,
    "Content-Type": "application/json",
  };

  constructor({ child, url }, data, flags) {
    Object.assign(this, { child, url, data, flags });
  }

  async json(path, body) {
    const sent = body && { method: "POST", body: JSON.stringify(body) };
    const reply = await fetch(this.url + path, { headers: this.headers, ...sent });
    if (!reply.ok) throw new Error(await reply.text());
    return reply.json();
  }

  /** Runs statements in a session that it leaves open, and gives the rows of the last. */
  async begin(statements, database = "app", ...more) {
    const requests = statements.map((sql) => ({ type: "execute", stmt: { sql } }));
    const { results } = await this.json(`db/${database}/v3/pipeline`, { requests: [...requests, ...more] });
    const failure = results.find((result) => result.error);
    if (failure) throw new Error(failure.error.message);
    return results[statements.length - 1].response.result.rows.map((row) => row.map((cell) => cell.value));
  }

  run(statements, database) {
    return this.begin(statements, database, { type: "close" });
  }

  async kill(signal = "SIGKILL") {
    if (this.child.signalCode || this.child.exitCode !== null) return;
    this.child.kill(signal);
    await once(this.child, "exit");
  }

  /** Starts again on the same folder and port, after `signal` if it is still running. */
  async restart(signal) {
    await this.kill(signal);
    Object.assign(this, await spawnServer(this.data, new URL(this.url).host, this.flags));
  }
}

export async function logIn(page, user, password) {
  await page.getByLabel("User").fill(user);
  await page.getByLabel("Password").fill(password);
  await page.getByRole("button", { name: "Log in" }).click();
}

export async function visit(page, title) {
  await page.locator("aside").getByRole("link", { name: title }).click();
  await page.locator("main > :not([inert])").getByRole("heading", { name: title, level: 1 }).waitFor();
}

/** Returns once the editor has run `sql`. */
export async function runInEditor(page, sql) {
  await page.getByRole("textbox", { name: "SQL" }).fill(sql);
  await page.keyboard.press("Control+Enter");
  await editorIsIdle(page);
}

export const editorIsIdle = (page) => page.locator("[aria-busy=false]").waitFor();
