// The server's routes. Addresses are relative, so that a proxy may serve the console under a path.

/** Kept only here: it is gone when the page is, and no other page can make the browser send it. */
let authorization = null;

/** Announces `refused` when the server no longer takes the login. */
export const logins = new EventTarget();

export class Refusal extends Error {
  constructor({ message = "The server refused.", code, advice }) {
    super(/[.!?]$/.test(message) ? message : `${message}.`);
    this.code = code;
    this.advice = advice;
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

export const post = (database, route, body, options) =>
  request(`db/${encodeURIComponent(database)}/v3/${route}`, body, options);

export async function pipeline(database, baton, requests, options) {
  return (await post(database, "pipeline", { baton, requests }, options)).json();
}

function argument(value) {
  if (value == null) return { type: "null" };
  return { type: typeof value === "string" ? "text" : "integer", value: String(value) };
}

export const execute = (sql, values = []) => ({ type: "execute", stmt: { sql, args: values.map(argument) } });

/** Runs one statement that only reads, in a session of its own. Rows are objects, in which integers are strings. */
export async function query(database, sql, ...values) {
  const [outcome] = (await pipeline(database, null, [execute(sql, values), { type: "close" }])).results;
  if (outcome.type === "error") throw new Refusal(outcome.error);
  const { cols, rows } = outcome.response.result;
  const named = (cell, column) => [cols[column].name, cell.value ?? null];
  return rows.map((row) => Object.fromEntries(row.map(named)));
}
