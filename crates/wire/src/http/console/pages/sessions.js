// This node's sessions, with those that may be in the way first.

import * as api from "../api.js";
import { ask, badge, empty, every, fill, h, heading, problem, refill, table } from "../dom.js";
import { counted, duration } from "../format.js";
import { excerpt } from "../grid.js";
import { chosenDatabase, noDatabase } from "./databases.js";

const REFRESH_MILLISECONDS = 2000;
const MOST_LISTED = 200;
const TONES = { active: "good", "idle in transaction": "warn" };

function byUrgency(one, other) {
  const isIdle = (session) => session.state === "idle";
  return isIdle(one) - isIdle(other) || other.state_seconds - one.state_seconds;
}

function list(all, end) {
  if (all.length === 0) return empty("No other sessions", "They show here as clients connect.");
  const columns = [
    ["Id", (session) => session.id, "number"],
    ["User", (session) => h("strong", {}, session.user)],
    ["Database", (session) => session.database],
    ["Client", (session) => `${session.protocol} ${session.client ?? ""}`],
    ["State", (session) => badge(session.state, TONES[session.state])],
    ["For", (session) => duration(session.state_seconds), "number"],
    ["Statement", (session) => excerpt(`Session ${session.id}`, session.statement), "code"],
    ["", (session) => h("button", { onclick: () => end(session) }, "End"), "actions"],
  ];
  return table(columns, all.sort(byUrgency).slice(0, MOST_LISTED));
}

export default function sessions(view, { profile, signal }) {
  const database = chosenDatabase(profile);
  if (!database) return fill(view, heading("Sessions"), noDatabase());
  const [count, outcome, content] = [h("span.hint"), h("div"), h("div.card")];

  async function load() {
    const isAsking = ({ state, statement }) => state === "active" && statement === "SHOW SESSIONS";
    const all = (await api.query(database.name, "SHOW SESSIONS")).filter((one) => !isAsking(one));
    const whose = profile.is_superuser ? "" : " of yours";
    const shown = all.length > MOST_LISTED ? `, of which ${MOST_LISTED} are shown` : "";
    fill(count, `${counted(all.length, "session")}${whose} on this node${shown}`);
    refill(content, list(all, end));
  }
  async function end({ id, user }) {
    const warning = h("p", {}, `${user} is disconnected, and any open transaction is rolled back.`);
    if (!(await ask(`End session ${id}?`, warning, "End session"))) return;
    document.activeElement.blur();
    const ended = () => h("p.notice", { role: "status" }, `Session ${id} has been ended.`);
    const killed = api.query(database.name, `KILL SESSION ${BigInt(id)}`);
    fill(outcome, await killed.then(ended, (error) => problem(error.message)));
    await refresh();
  }
  const refresh = () => load().catch((error) => fill(content, problem(error.message)));
  fill(view, heading("Sessions", count), outcome, content);
  every(REFRESH_MILLISECONDS, signal, refresh);
}
