// The SQL editor. Its text, results and session last while the user visits other pages.

import { Session } from "../api.js";
import { ask, badge, fill, h, heading, link, problem } from "../dom.js";
import { editor } from "../editor.js";
import { counted, duration } from "../format.js";
import { grid } from "../grid.js";
import { coloured, statements } from "../sql.js";
import { chosenDatabase, noDatabase } from "./databases.js";

/** Of a long script, the results of only the last statements stay. */
const MOST_RESULTS = 20;
const STOPPED =
  "Stopped. The statement may have finished first, so check before you run it again. " +
  "The next one starts a new session.";
const EXPIRED = "The session has ended, with any transaction in it. Run again to start a new one.";

function resultCard(sql, note, content) {
  const title = h("code", {}, coloured(sql.slice(0, 200).replace(/\s+/g, " ")));
  return h("section.card.result", {}, h("header", {}, title, h("span.hint", {}, note)), content);
}

function summary({ columns, rows, changes, isCut }) {
  if (columns.length > 0) return `${isCut ? "The first " : ""}${counted(rows.length, "row")}`;
  return changes > 0 ? `${counted(changes, "row")} changed` : "Done";
}

class Workbench {
  #running = null;
  #isInTransaction = false;

  constructor(user, database) {
    this.user = user;
    this.session = new Session(database);
    this.editor = editor(() => this.run());
    this.results = h("div.stack", { "aria-live": "polite" });
    this.state = h("span");
    const onclick = () => (this.#running ? this.#running.abort() : this.run());
    this.button = h("button.primary", { onclick }, "Run");
    addEventListener("pagehide", () => this.session.close());
  }

  /** Keeps its session if the user would rather not lose what is going on in it. */
  async use(database) {
    if (database === this.session.database) return;
    const warning = h("p", {}, `The work that is open on ${this.session.database} will be rolled back.`);
    const isBusy = this.#isInTransaction || this.#running;
    if (isBusy && !(await ask(`Change to ${database}?`, warning, "Change"))) return;
    this.#running?.abort();
    this.session.close();
    this.session = new Session(database);
    this.#showTransaction(false);
    fill(this.results);
  }

  #showTransaction(isOpen) {
    this.#isInTransaction = isOpen;
    fill(this.state, isOpen && badge("In a transaction", "warn"));
  }

  /** Stops at the first statement that fails. */
  async run() {
    if (this.#running) return;
    const { session } = this;
    const { signal } = (this.#running = new AbortController());
    fill(this.button, "Stop");
    fill(this.results);
    const script = statements(this.editor.chosen());
    for (const [index, sql] of script.entries()) {
      const began = performance.now();
      try {
        const result = await session.run(sql, signal);
        const note = `${summary(result)} · ${duration((performance.now() - began) / 1000)}`;
        this.#add(resultCard(sql, note, result.columns.length > 0 && grid(result)));
      } catch (error) {
        const left = script.length - index - 1;
        const note = left > 0 ? `Failed; ${counted(left, "statement")} after it did not run` : "Failed";
        const message = error.code === "STREAM_EXPIRED" ? EXPIRED : error.message;
        this.#add(resultCard(sql, note, problem(signal.aborted ? STOPPED : message)));
        if (signal.aborted) session.close();
        break;
      }
    }
    this.#showTransaction(await session.isInTransaction().catch(() => false));
    this.#running = null;
    fill(this.button, "Run");
  }

  #add(card) {
    this.results.append(card);
    if (this.results.childElementCount > MOST_RESULTS) this.results.firstChild.remove();
  }
}

let bench = null;

export default async function query(view, { profile, parameters }) {
  const chosen = chosenDatabase(profile, parameters.get("database") ?? bench?.session.database);
  if (!chosen) return fill(view, heading("SQL"), noDatabase());
  if (bench?.user !== profile.user) bench = new Workbench(profile.user, chosen.name);
  await bench.use(chosen.name);

  const option = ({ name, may_write }) =>
    h("option", { value: name }, may_write ? name : `${name} (read only)`);
  const onchange = () => bench.use(picker.value).then(showDatabase);
  const picker = h("select", { "aria-label": "Database", onchange }, profile.databases.map(option));
  const showDatabase = () => (picker.value = bench.session.database);
  showDatabase();
  const hint = h("span.hint", {}, h("kbd", {}, "Ctrl"), h("kbd", {}, "Enter"), " runs the selection, or all");
  const bar = h("div.bar", {}, bench.button, hint, bench.state);
  fill(view, heading("SQL", picker), h("div.stack", {}, h("div.card", {}, bench.editor.element, bar), bench.results));

  // Anyone can send a link, so its SQL is shown and not run.
  if (parameters.has("sql")) bench.editor.add(parameters.get("sql"));
  history.replaceState(null, "", link("sql"));
  bench.editor.focus();
}
