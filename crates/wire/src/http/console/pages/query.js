// The SQL page. Each database has an editor of its own, which lasts while the user visits other pages.

import { ask, caution, fill, h, heading, link } from "../dom.js";
import { coloured } from "../sql.js";
import { Workbench } from "../workbench.js";
import { chosenDatabase, missingDatabase, noDatabase } from "./databases.js";

/** By the name of their database. Only `current` can have a transaction or a statement running. */
const benches = new Map();
let current = null;
let owner = null;

const closeAll = (reason) => benches.forEach((bench) => bench.close(reason));
addEventListener("pagehide", () => closeAll("The page was left."));
addEventListener("beforeunload", (event) => current?.isBusy && event.preventDefault());

/** Resolves to false if the user would rather not lose what is going on in the current editor. */
async function leaveFor(database, signal) {
  if (!current?.isBusy || current.database === database) return true;
  const warning = h("p", {}, `The work that is open on ${current.database} will be stopped and rolled back.`);
  if (!(await ask(`Change to ${database}?`, warning, "Change", signal))) return false;
  if (current.isBusy) current.close(`You changed to ${database}.`);
  return true;
}

/** `sql` goes along to the database that is picked. */
function picker({ databases }, chosen, sql) {
  const option = ({ name, may_write }) =>
    h("option", { value: name, selected: name === chosen }, may_write ? name : `${name} (read only)`);
  const prompt = !chosen && h("option", { value: "", selected: true, disabled: true }, "Choose a database");
  const onchange = ({ target }) => (location.hash = link("sql", { database: target.value, ...(sql && { sql }) }));
  return h("select", { "aria-label": "Database", onchange }, prompt, databases.map(option));
}

/** Shows the text, which can be copied but not run. */
function showUnplaced(view, profile, name, sql) {
  const unnamed = "This link names no database. Choose the one that its SQL is for.";
  const notice = name === null ? caution(unnamed) : missingDatabase(name);
  const text = sql || benches.get(name)?.editor.text();
  const shown = text && h("div.card", {}, h("pre.definition.alone", {}, coloured(text)));
  fill(view, heading("SQL", picker(profile, null, sql)), notice, shown || null);
  benches.get(name)?.close("The database was dropped, or you could no longer use it.");
}

export default async function query(view, { profile, parameters, signal }) {
  if (owner !== profile.user) {
    closeAll();
    benches.clear();
    [owner, current] = [profile.user, null];
  }
  const sql = parameters.get("sql");
  const name = parameters.get("database") ?? (sql ? null : (current?.database ?? chosenDatabase(profile)?.name));
  if (name === undefined) return fill(view, heading("SQL"), noDatabase());
  if (name === null || !chosenDatabase(profile, name)) return showUnplaced(view, profile, name, sql);

  const mayLeave = await leaveFor(name, signal);
  if (signal.aborted) return;
  if (mayLeave) {
    if (!benches.has(name)) benches.set(name, new Workbench(name));
    current = benches.get(name);
    // Anyone can send a link, so its SQL is shown and not run.
    if (sql) current.editor.offer(sql);
  }
  fill(view, heading("SQL", picker(profile, current.database)), current.element);
  // A reload comes back to this database.
  history.replaceState(null, "", link("sql", { database: current.database }));
  current.editor.focus();
}
