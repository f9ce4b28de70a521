// This node's sessions, with those that may be in the way first.

import * as api from "../api.js";
import { ask, badge, button, caution, empty, every, fill, h, heading, problem, refill, table } from "../dom.js";
import { counted, duration } from "../format.js";
import { excerpt } from "../grid.js";
import { change, isInDoubt } from "../session.js";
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
    ["", (session) => button("button", "End", () => end(session)), "actions"],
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
  async function end({ id, user, protocol, client, ...session }) {
    // The list moves as it is refreshed, so this says whose row was clicked.
    const who = `${user}, on ${session.database} by ${protocol}${client ? ` from ${client}` : ""},`;
    const warning = h("p", {}, `${who} is disconnected, and any open transaction is rolled back.`);
    const statement = session.statement && h("pre.whole.quoted", {}, session.statement);
    if (!(await ask(`End session ${id}?`, [warning, statement], "End session", signal))) return;
    document.activeElement.blur();
    const ended = () => h("p.notice", { role: "status" }, `Session ${id} has been ended.`);
    const failed = (error) =>
      isInDoubt(error)
        ? caution(`Session ${id} may have been ended. ${error.message}`)
        : problem(`No session was ended: ${error.message}`);
    fill(outcome, await change(database.name, `KILL SESSION ${BigInt(id)}`).then(ended, failed));
    await refresh();
  }
  const refresh = () => load().catch((error) => fill(content, problem(error.message)));
  fill(view, heading("Sessions", count), outcome, content);
  every(REFRESH_MILLISECONDS, signal, refresh);
}
