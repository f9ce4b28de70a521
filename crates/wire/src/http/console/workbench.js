// One database's SQL editor, with its own text, results and session.

import { badge, button, caution, fill, h, problem } from "./dom.js";
import { editor } from "./editor.js";
import { counted, duration } from "./format.js";
import { grid } from "./grid.js";
import { NoReply, Session, isInDoubt } from "./session.js";
import { LONGEST_COLOURED, coloured, effectOf, statements } from "./sql.js";

/** Of a long script, the results of only the last statements stay. */
const MOST_RESULTS = 20;
/** How long Stop waits to be told whether the statement finished first. */
const STOP_MILLISECONDS = 5000;
const NEW_SESSION = "The next run starts a new session, without the temporary tables and settings of this one.";
const CHECK_FIRST = "Check whether it took effect before you run it again.";

function resultCard(sql, note, content) {
  const title = h("code", {}, coloured(sql.slice(0, 200).replace(/\s+/g, " ")));
  return h("section.card.result", {}, h("header", {}, title, h("span.hint", {}, note)), content);
}

function summary({ columns, rows, changes, isCut }) {
  if (columns.length > 0) return `${isCut ? "The first " : ""}${counted(rows.length, "row")}`;
  return changes > 0 ? `${counted(changes, "row")} changed` : "Done";
}

/** A title and a notice for a statement that gave no result. */
function verdict(error, { mayHaveCommitted, isStopped, kept }) {
  if (mayHaveCommitted) return ["May have committed", caution(`${error.message} `, CHECK_FIRST)];
  if (isStopped && error.advice !== "fix") return ["Stopped", caution("Stopped. The statement changed nothing.")];
  if (isInDoubt(error)) return [error instanceof NoReply ? "No reply" : "May have run", caution(error.message)];
  if (kept > 0) return [`Failed after ${counted(kept, "row")} changed, which FAIL keeps`, problem(error.message)];
  return ["Failed", problem(error.message)];
}

export class Workbench {
  #session = null;
  /** The run that is going on: the `controller` of its requests, and whether it `isStopped`. */
  #running = null;
  /** As the user has been told. */
  #isInTransaction = false;
  /** A transaction is gone. Nothing runs until the user has seen that, since it would commit on its own. */
  #isHeld = false;

  #editor = editor({ onRun: () => this.#run(), onChange: () => this.#showScope() });
  #runButton = button("button.primary", "Run", () => this.#run());
  #stopButton = button("button", "Stop", () => this.#stop());
  #scope = h("span");
  #state = h("span");
  #notice = h("div");
  #results = h("div.stack", { "aria-live": "polite" });

  constructor(database) {
    this.database = database;
    const hint = h("span.hint", {}, h("kbd", {}, "Ctrl"), h("kbd", {}, "Enter"), this.#scope);
    const bar = h("div.bar", {}, this.#runButton, this.#stopButton, hint, this.#state, this.#editor.tools);
    const card = h("div.card", {}, this.#editor.element, bar);
    this.element = h("div", {}, this.#notice, h("div.stack", {}, card, this.#results));
    this.#showScope();
    this.#showState();
  }

  get editor() {
    return this.#editor;
  }

  get isBusy() {
    return this.#isInTransaction || this.#running !== null;
  }

  /** Stops what is running, rolls back and ends the session. */
  close(reason) {
    if (this.#running) return this.#stop();
    this.#session?.end();
    this.#reconcile(reason);
  }

  #stop() {
    const running = this.#running;
    running.isStopped = true;
    this.#session?.end();
    setTimeout(() => running.controller.abort(), STOP_MILLISECONDS);
    this.#showState();
  }

  async #run() {
    const script = statements(this.#editor.chosen());
    if (this.#running || this.#isHeld || script.length === 0) return;
    const running = (this.#running = { controller: new AbortController(), isStopped: false });
    fill(this.#notice);
    fill(this.#results);
    this.#showState();
    const { reason, mayHaveCommitted } = (await this.#connect()) ?? (await this.#runScript(script));
    this.#running = null;
    if (running.isStopped) this.#session?.end();
    this.#reconcile(running.isStopped ? "The run was stopped." : reason, mayHaveCommitted);
  }

  /** Resolves to nothing if statements can be sent. A session that is gone is found before any is. */
  async #connect() {
    const { signal } = this.#running.controller;
    try {
      if (this.#session) await this.#session.check(signal);
      else this.#session = await Session.open(this.database, signal);
    } catch (error) {
      const expired = "The server has restarted, or the session was ended or left idle for too long.";
      const reason = `Nothing was run. ${error.code === "STREAM_EXPIRED" ? expired : error.message}`;
      if (!this.#session) fill(this.#notice, problem(reason));
      return { reason };
    }
    if (this.#isInTransaction && !this.#session.isInTransaction) return { reason: "Nothing was run." };
  }

  /** Stops at the first statement that gives no result. */
  async #runScript(script) {
    const [session, running] = [this.#session, this.#running];
    for (const [index, sql] of script.entries()) {
      const left = script.length - index - 1;
      const rest = left > 0 ? `; ${counted(left, "statement")} after it did not run` : "";
      if (running.isStopped) {
        this.#add(resultCard(sql, `Stopped before it ran${rest}`));
        break;
      }
      const began = performance.now();
      try {
        const result = await session.run(sql, running.controller.signal);
        const note = `${summary(result)} · ${duration((performance.now() - began) / 1000)}`;
        this.#add(resultCard(sql, note, result.columns.length > 0 && grid(result)));
        this.#isInTransaction = session.isInTransaction;
        this.#showState();
      } catch (error) {
        const facts = await this.#examine(sql, error);
        const [title, notice] = verdict(error, facts);
        this.#add(resultCard(sql, title + rest, notice));
        const reason = error instanceof NoReply ? error.message : "The error below ended it.";
        return { reason, mayHaveCommitted: facts.mayHaveCommitted };
      }
    }
    return {};
  }

  /** What `error` means for the statement, and for the session. */
  async #examine(sql, error) {
    const [session, effect, { controller, isStopped }] = [this.#session, effectOf(sql), this.#running];
    const couldCommit = this.#isInTransaction ? effect === "commit" : effect !== "read" && effect !== "begin";
    const isConstraint = error.code === "SQLITE_CONSTRAINT" && effect === "rows";
    const mayBeOver = this.#isInTransaction || ["DATABASE_NOT_FOUND", "STREAM_EXPIRED"].includes(error.code);
    const changes = mayBeOver || isConstraint ? await session.recover(controller.signal) : null;
    // The user may take it that the transaction has begun.
    if (effect === "begin" && session.hasEnded) this.#isInTransaction = true;
    return { mayHaveCommitted: couldCommit && isInDoubt(error), isStopped, kept: isConstraint ? changes : 0 };
  }

  /** Tells the user of a transaction or a session that they did not end themselves. */
  #reconcile(reason, mayHaveCommitted = false) {
    const session = this.#session;
    const next = session?.hasEnded && ` ${NEW_SESSION}`;
    const isOpen = session !== null && !session.hasEnded && session.isInTransaction;
    if (this.#isInTransaction && !isOpen) {
      const title = `The transaction is gone, and ${mayHaveCommitted ? "may have committed" : "was rolled back"}.`;
      const release = button("button", "Continue without it", () => this.#release());
      const advice = " From here each statement commits on its own, until the next BEGIN.";
      const text = h("p", {}, h("strong", {}, title), "\n", reason, advice, next);
      fill(this.#notice, h("div.notice.warn.decision", { role: "alert" }, text, release));
      this.#isHeld = true;
    } else if (next && !this.#isHeld) {
      const title = mayHaveCommitted ? "A statement may have committed." : "The session has ended.";
      fill(this.#notice, caution(h("strong", {}, title), "\n", reason, next));
    }
    this.#isInTransaction = isOpen;
    if (next) this.#session = null;
    this.#showState();
  }

  #release() {
    this.#isHeld = false;
    fill(this.#notice);
    this.#showState();
    this.#editor.focus();
  }

  #showState() {
    this.#runButton.disabled = this.#running !== null || this.#isHeld;
    this.#stopButton.disabled = this.#running === null || this.#running.isStopped;
    this.element.setAttribute("aria-busy", this.#running !== null);
    fill(this.#state, this.#isInTransaction && badge("In a transaction", "warn"));
  }

  /** The text may be longer than its box, so this counts what would run. */
  #showScope() {
    const sql = this.#editor.chosen();
    const count = sql.length > LONGEST_COLOURED ? "a long script" : counted(statements(sql).length, "statement");
    const what = this.#editor.hasSelection() ? `the selection, ${count},` : count;
    fill(this.#scope, ` runs ${sql ? what : "the selection, or all,"} on `, h("strong", {}, this.database));
  }

  #add(card) {
    this.#results.append(card);
    if (this.#results.childElementCount > MOST_RESULTS) this.#results.firstChild.remove();
  }
}
