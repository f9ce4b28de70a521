// A session that lasts from one statement to the next, with its transaction and temporary tables.

import { Refusal, execute, pipeline, post } from "./api.js";

/** How much of a result is fetched, so that a careless SELECT does not swamp the browser. */
const MOST_ROWS = 1000;
const MOST_CHARACTERS = 16 << 20;
const RETRY_MILLISECONDS = 1000;
const CLOSE = { type: "close" };
const GET_AUTOCOMMIT = { type: "get_autocommit" };

/**
 * Of these two steps, which run nothing, the server answers only one. So a statement's own reply tells
 * whether it left a transaction open, and no second request can fail to.
 */
const AUTOCOMMIT = { type: "is_autocommit" };
const STATE_STEPS = [AUTOCOMMIT, { type: "not", cond: AUTOCOMMIT }].map((condition) => ({ condition, stmt: { sql: "" } }));
const IN_TRANSACTION_STEP = 2;

/** A statement was sent, and what became of it is not known. */
export class NoReply extends Error {
  constructor(cause) {
    super("The server's reply did not arrive.", { cause });
  }
}

export const isInDoubt = (error) => error instanceof NoReply || error.advice === "unknown";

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

/** Reads a cursor's reply. `isInTransaction` is missing if it was not read to its end. */
async function readCursor(reply) {
  const read = { result: { columns: [], rows: [] } };
  const { result } = read;
  let characters = 0;
  for await (const line of lines(reply)) {
    const entry = JSON.parse(line);
    if ("baton" in entry) read.baton = entry.baton;
    else if (entry.step > 0) read.isInTransaction = entry.step === IN_TRANSACTION_STEP;
    else if (entry.error) read.refusal = new Refusal(entry.error);
    else if (entry.type === "step_begin") result.columns = entry.cols;
    else if (entry.type === "step_end") result.changes = entry.affected_row_count;
    else if (entry.type === "row") {
      result.isCut = result.rows.length === MOST_ROWS || characters > MOST_CHARACTERS;
      if (result.isCut) return read;
      result.rows.push(entry.row);
      characters += line.length;
    }
  }
  if (read.isInTransaction === undefined) throw new Error("The reply ended early.");
  return read;
}

/** Keeps trying while the server is out of reach, since the session may hold the write lock. */
async function kill(database, id) {
  // A node that has no leader can do it too.
  const requests = [execute("SET read_consistency = local"), execute(`KILL SESSION ${id}`), CLOSE];
  for (;;) {
    const sent = pipeline(database, null, requests, { keepalive: true, signal: AbortSignal.timeout(10_000) });
    const error = await sent.then(({ results }) => results[1].error, (error) => error);
    if (!error || error.advice === "fix") return;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
  }
}

/**
 * It ends for good when a request fails, and never becomes another session, in which the rest of a
 * transaction would commit on its own.
 */
export class Session {
  #database;
  #id;
  /** `null` while a request has it. */
  #baton;
  #hasEnded = false;
  #isInTransaction = false;

  /**
   * A request of its own, because a browser sends a request again if its connection closes without a
   * reply. With a baton, which works once, a statement cannot run twice.
   */
  static async open(database, signal) {
    const { baton, results } = await pipeline(database, null, [execute("SHOW session_id")], { signal });
    const [{ error, response }] = results;
    if (error) throw new Refusal(error);
    return new Session(database, BigInt(response.result.rows[0][0].value), baton);
  }

  constructor(database, id, baton) {
    this.#database = database;
    this.#id = id;
    this.#baton = baton;
  }

  get hasEnded() {
    return this.#hasEnded;
  }

  /** As of the last reply, also if the session has ended since. */
  get isInTransaction() {
    return this.#isInTransaction;
  }

  /** `send` is given the baton, and resolves to something that has the next. */
  async #exchange(send) {
    const baton = this.#baton;
    this.#baton = null;
    try {
      if (!baton || this.#hasEnded) throw new Error("The session has ended.");
      const answer = await send(baton);
      this.#baton = answer.baton;
      return answer;
    } catch (error) {
      this.end();
      throw error;
    }
  }

  /** Resolves to the results of `requests`. With none, it only shows that the session is still there. */
  async check(signal, ...requests) {
    const send = (baton) => pipeline(this.#database, baton, [...requests, GET_AUTOCOMMIT], { signal });
    const { results } = await this.#exchange(send);
    this.#isInTransaction = !results.pop().response.is_autocommit;
    return results;
  }

  /** Throws a `Refusal` if the server says that the statement failed, and otherwise `NoReply`. */
  async run(sql, signal, values = []) {
    const batch = { steps: [{ stmt: execute(sql, values).stmt }, ...STATE_STEPS] };
    const send = (baton) => post(this.#database, "cursor", { baton, batch }, { signal }).then(readCursor);
    const read = await this.#exchange(send).catch((error) => {
      // Any other refusal may be of the browser's second try, or come from a proxy.
      throw error.code === "BODY_TOO_LARGE" ? error : new NoReply(error);
    });
    this.#isInTransaction = read.isInTransaction ?? this.#isInTransaction;
    if (read.refusal) throw read.refusal;
    return read.result;
  }

  /**
   * After a refusal, finds out what is left. The server shows a transaction that it has rolled back as open,
   * and refuses its statements. Resolves to `changes()`, if the session can still run a statement.
   */
  async recover(signal) {
    const probe = execute("SELECT changes()");
    try {
      const [{ response, error }] = await this.check(signal, probe);
      if (!error) return Number(response.result.rows[0][0].value);
      const [, again] = await this.check(signal, execute("ROLLBACK"), probe);
      if (again.error) this.end();
    } catch {
      // That has ended the session.
    }
    return null;
  }

  /** Rolls back, and stops a statement that is running. Its reply may still arrive. */
  end() {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    const byId = () => kill(this.#database, this.#id);
    if (this.#baton) pipeline(this.#database, this.#baton, [CLOSE], { keepalive: true }).catch(byId);
    else byId();
  }
}

/** Runs a statement that changes something, once at most. See `isInDoubt` for what it throws. */
export async function change(database, sql, ...values) {
  const session = await Session.open(database);
  return session.run(sql, undefined, values).finally(() => session.end());
}
