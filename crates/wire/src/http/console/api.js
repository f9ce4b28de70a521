// The server's routes. Addresses are relative, so that a proxy may serve the console under a path.

/** Kept only here: it is gone when the page is, and no other page can make the browser send it. */
let authorization = null;

/** Announces `refused` when the server no longer takes the login. */
export const logins = new EventTarget();

export class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

/** Without a user, `secret` is a token. */
export function useLogin(user, secret) {
  const bytes = new TextEncoder().encode(`${user}:${secret}`);
  const basic = `Basic ${btoa(String.fromCodePoint(...bytes))}`;
  authorization = user ? basic : `Bearer ${encodeURI(secret.trim())}`;
}

async function request(path, body, options) {
  const headers = { "Content-Type": "application/json" };
  if (authorization) headers.Authorization = authorization;
  const sent = body ? { method: "POST", body: JSON.stringify(body) } : {};
  // Without `omit`, a refusal would bring up the browser's own login box.
  const all = { headers, credentials: "omit", cache: "no-store", ...sent, ...options };
  const reply = await fetch(path, all).catch((cause) => {
    throw new Error("The server does not answer.", { cause });
  });
  if (reply.ok) return reply;
  if (reply.status === 401) logins.dispatchEvent(new Event("refused"));
  const unexplained = () => ({ message: `The server answered ${reply.status}.` });
  throw new Refusal(await reply.json().catch(unexplained));
}

const get = (path) => request(path, null, { signal: AbortSignal.timeout(10_000) });

export const status = async () => (await get("v1/status")).json();
export const metrics = async () => (await get("metrics")).text();

export async function profile() {
  const profile = await (await get("v1/whoami")).json();
  profile.databases.sort((one, other) => one.name.localeCompare(other.name));
  return profile;
}

const route = (database, name) => `db/${encodeURIComponent(database)}/v3/${name}`;

function argument(value) {
  if (value == null) return { type: "null" };
  return { type: typeof value === "string" ? "text" : "integer", value: String(value) };
}

/** Runs one statement in a session of its own. Rows are objects, in which integers are strings. */
export async function query(database, sql, ...values) {
  const execute = { type: "execute", stmt: { sql, args: values.map(argument) } };
  const body = { requests: [execute, { type: "close" }] };
  const [outcome] = (await (await request(route(database, "pipeline"), body)).json()).results;
  if (outcome.type === "error") throw new Refusal(outcome.error);
  const { cols, rows } = outcome.response.result;
  const named = (cell, column) => [cols[column].name, cell.value ?? null];
  return rows.map((row) => Object.fromEntries(row.map(named)));
}

async function* lines(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let begun = "";
  try {
    for (let part; !(part = await reader.read()).done; ) {
      const [first, ...others] = part.value.split("\n");
      begun += first;
      for (const other of others) {
        yield begun;
        begun = other;
      }
    }
  } finally {
    // Hanging up is how the rest of a result is declined.
    await reader.cancel().catch(() => {});
  }
}

/** How much of a result is fetched, so that a careless SELECT does not swamp the browser. */
const MOST_ROWS = 1000;
const MOST_CHARACTERS = 16 << 20;

/** A session that lasts from one statement to the next, with its transaction and temporary tables. */
export class Session {
  #baton = null;

  constructor(database) {
    this.database = database;
  }

  /** A baton works once, so if no new one comes back, the next request starts a new session. */
  #send(name, body, options) {
    const baton = this.#baton;
    this.#baton = null;
    return request(route(this.database, name), { baton, ...body }, options);
  }

  async run(sql, signal) {
    const reply = await this.#send("cursor", { batch: { steps: [{ stmt: { sql } }] } }, { signal });
    const result = { columns: [], rows: [] };
    let characters = 0;
    for await (const line of lines(reply)) {
      const entry = JSON.parse(line);
      if ("baton" in entry) this.#baton = entry.baton;
      if (entry.error) throw new Refusal(entry.error);
      if (entry.type === "step_begin") result.columns = entry.cols;
      if (entry.type === "step_end") result.changes = entry.affected_row_count;
      if (entry.type !== "row") continue;
      if (result.rows.length === MOST_ROWS || characters > MOST_CHARACTERS) {
        return { ...result, isCut: true };
      }
      result.rows.push(entry.row);
      characters += line.length;
    }
    return result;
  }

  async isInTransaction() {
    if (!this.#baton) return false;
    const body = { requests: [{ type: "get_autocommit" }] };
    const { baton, results } = await (await this.#send("pipeline", body)).json();
    this.#baton = baton;
    return results[0].response?.is_autocommit === false;
  }

  /** Rolls back. If the request is lost, the server's timeouts do that. */
  close() {
    if (!this.#baton) return;
    this.#send("pipeline", { requests: [{ type: "close" }] }, { keepalive: true }).catch(() => {});
  }
}
