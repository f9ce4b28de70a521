// The job queue by state. Counting reads the whole table, so this page refreshes only when asked.

import * as api from "../api.js";
import { button, caution, empty, fill, h, heading, link, problem, table } from "../dom.js";
import { integer } from "../format.js";
import { excerpt } from "../grid.js";
import { change, isInDoubt } from "../session.js";

const PAGE_SIZE = 50;
const STATES = new Map([
  ["QUEUED", "Queued"],
  ["RUNNING", "Running"],
  ["RUNQUEUED", "Leased"],
  ["PAUSED", "Paused"],
  ["FAILED", "Failed"],
  ["FINISHED", "Finished"],
  ["CANCELLED", "Cancelled"],
]);

const HAS_TABLE = "SELECT 1 AS found FROM sqlite_schema WHERE name = 'jobs' COLLATE NOCASE";
const COUNTS = "SELECT state, count(*) AS count FROM jobs WHERE instr(name, ?) GROUP BY state";
const LIST = `
  SELECT jobID, name, priority, nextRun, CAST(lastRun AS TEXT) AS lastRun, substr(data, 1, 100000) AS data
  FROM jobs WHERE state = ? AND instr(name, ?) AND jobID <= ? ORDER BY jobID DESC LIMIT ${PAGE_SIZE + 1}`;
const LARGEST_ID = 2n ** 63n - 1n;
// Not RequeueJobs, which would also take back a job that has begun to run since the page was drawn.
// One that has run and failed again has another `lastRun`, and the user has not seen that failure.
// Without its count of leases, the job gets all of its tries again.
const RETRY = `
  UPDATE jobs SET state = 'QUEUED', nextRun = datetime(), lease = NULL, nextData = NULL,
    data = iif(json_valid(data) AND data ->> '$.retryAfterCount' NOTNULL,
               json_remove(data, '$.retryAfterCount'), data)
  WHERE jobID = ? AND state = 'FAILED' AND name = ? AND CAST(lastRun AS TEXT) IS ? RETURNING jobID`;

function tabs(counts, { state: chosen, name }) {
  const tab = ([state, title]) => {
    const count = Number(counts.find((one) => one.state === state)?.count ?? 0);
    const attributes = { href: link("jobs", { state, name }), "aria-current": String(state === chosen) };
    const tone = state === "FAILED" && count > 0 ? ".alarming" : "";
    return h(`a.card.tile${tone}`, attributes, h("h2", {}, title), h("strong", {}, integer(count)));
  };
  return h("nav.tiles", { "aria-label": "States" }, Array.from(STATES, tab));
}

function list(found, choice, retry) {
  if (found.length === 0) return empty("No jobs here", "None is in this state now.");
  const columns = [
    ["Id", (job) => job.jobID, "number"],
    ["Name", (job) => h("strong", {}, job.name)],
    ["Priority", (job) => job.priority, "number"],
    ["Next run (UTC)", (job) => job.nextRun],
    ["Last run (UTC)", (job) => job.lastRun ?? "–"],
    ["Data", (job) => excerpt(`Job ${job.jobID}`, job.data), "code"],
  ];
  if (retry) columns.push(["", (job) => button("button", "Retry", () => retry(job)), "actions"]);
  const next = found[PAGE_SIZE];
  const older = next && h("div.bar", {}, h("a", { href: link("jobs", { ...choice, from: next.jobID }) }, "Older"));
  return [table(columns, found.slice(0, PAGE_SIZE)), older];
}

export default function jobs(view, { profile, parameters }) {
  const database = profile.databases.find((one) => one.holds_jobs);
  if (!database) {
    return fill(view, heading("Jobs"), empty("No access", "You may not read the database that holds the jobs."));
  }
  const choice = { state: parameters.get("state") ?? "QUEUED", name: parameters.get("name") ?? "" };
  const query = (...statement) => api.query(database.name, ...statement);
  const [outcome, content] = [h("div"), h("div.stack")];
  const fail = (error) => fill(outcome, problem(error.message));

  async function retry(job) {
    const done = ({ rows }) => {
      const what = rows.length > 0 ? "is queued again" : "has changed since it was listed, so it was left alone";
      return h("p.notice", { role: "status" }, `Job ${job.jobID} ${what}.`);
    };
    const failed = (error) =>
      isInDoubt(error)
        ? caution(`Job ${job.jobID} may have been queued again. ${error.message}`)
        : problem(`Job ${job.jobID} was not queued. ${error.message}`);
    const notice = await change(database.name, RETRY, BigInt(job.jobID), job.name, job.lastRun).then(done, failed);
    await load().catch((error) => fill(outcome, problem(`The list may be old. ${error.message}`)));
    outcome.prepend(notice);
  }
  async function load() {
    fill(outcome);
    if ((await query(HAS_TABLE)).length === 0) {
      const example = h("code", {}, "INSERT INTO jobs (name) VALUES ('mail/welcome')");
      return fill(content, h("div.card", {}, empty("No jobs yet", "Enqueue one with ", example)));
    }
    const from = BigInt(parameters.get("from") ?? LARGEST_ID);
    const asked = [query(COUNTS, choice.name), query(LIST, choice.state, choice.name, from)];
    const [counts, found] = await Promise.all(asked);
    const mayRetry = database.may_write && choice.state === "FAILED";
    const rows = list(found, choice, mayRetry && retry);
    fill(content, tabs(counts, choice), h("div.card", {}, rows));
  }
  const onchange = ({ target }) => (location.hash = link("jobs", { ...choice, name: target.value }));
  const label = "Name contains";
  const filter = h("input", { type: "search", placeholder: label, "aria-label": label, value: choice.name, onchange });
  const refresh = h("button", { onclick: () => load().catch(fail) }, "Refresh");
  fill(view, heading("Jobs", filter, refresh), outcome, content);
  load().catch(fail);
}
