// Nodes, shards and the backup, as /v1/status gives them.

import * as api from "../api.js";
import { badge, card, empty, every, fill, h, heading, problem, refill, table } from "../dom.js";
import { duration, integer, size } from "../format.js";

const REFRESH_MILLISECONDS = 2000;
/** From best to worst. A node is shown with the worst that any shard says of it. */
const STATES = ["up", "filling", "unknown", "down"];
const TONES = { up: "good", shipping: "good", down: "bad", failing: "bad", refused: "bad", standby: "plain" };

const stateBadge = (state) => badge(state, TONES[state] ?? "warn");

/** A single server has no members. */
function membersOf(shard) {
  const alone = (name) => ({ name, role: "voter", state: "up", synced: shard.commit });
  return shard.members?.length > 0 ? shard.members : shard.voters.map(alone);
}

function nodesOf(shards) {
  const nodes = new Map();
  for (const shard of shards) {
    for (const member of membersOf(shard)) {
      const node = nodes.get(member.name) ?? { ...member, leads: 0, holds: 0, lag: null };
      node.holds += 1;
      if (member.role === "voter") node.role = member.role;
      node.leads += shard.leader === member.name;
      if (member.synced != null) node.lag = Math.max(node.lag, shard.commit - member.synced, 0);
      if (STATES.indexOf(member.state) > STATES.indexOf(node.state)) node.state = member.state;
      nodes.set(member.name, node);
    }
  }
  return [...nodes.values()].sort((one, other) => one.name.localeCompare(other.name));
}

function nodes(status) {
  const name = (node) => [h("strong", {}, node.name), node.name === status.node && badge("this node")];
  const columns = [
    ["Name", name],
    ["State", (node) => stateBadge(node.state)],
    ["Role", (node) => node.role],
    ["Peer address", (node) => node.address ?? "–", "code"],
    ["Shards held", (node) => integer(node.holds), "number"],
    ["Shards led", (node) => integer(node.leads), "number"],
    ["Entries behind", (node) => integer(node.lag), "number"],
  ];
  return card("Nodes", table(columns, nodesOf(status.shards)));
}

function shards(status) {
  const health = (shard) => {
    if (shard.fault) return [badge("fault", "bad"), shard.fault];
    if (!shard.leader) return badge("no leader", "bad");
    const isWhole = membersOf(shard).every(({ state }) => state === "up");
    return isWhole ? badge("healthy", "good") : badge("degraded", "warn");
  };
  const columns = [
    ["Shard", (shard) => h("strong", {}, String(shard.id))],
    ["State", health],
    ["Leader", (shard) => shard.leader ?? "–"],
    ["Voters", (shard) => shard.voters.join(", ")],
    ["Term", (shard) => integer(shard.term), "number"],
    ["Committed", (shard) => integer(shard.commit), "number"],
    ["Applied here", (shard) => integer(shard.applied), "number"],
  ];
  return card("Shards", table(columns, status.shards));
}

function backup(status) {
  const backups = status.backup ? [status.backup] : [];
  if (backups.length === 0) {
    return card("Backup", empty("No backup is kept", "Start the server with --backup to keep every commit."));
  }
  const columns = [
    ["Place", (one) => one.url, "code"],
    ["State", (one) => stateBadge(one.state)],
    ["Last snapshot (UTC)", (one) => one.last_snapshot?.slice(0, 19).replace("T", " ") ?? "–"],
    ["Lag", (one) => duration(one.lag_seconds), "number"],
    ["Shipped", (one) => size(one.bytes_shipped), "number"],
    ["Failures", (one) => integer(one.failures), "number"],
  ];
  return card("Backup", table(columns, backups), backups.map((one) => one.error && problem(one.error)));
}

export default function cluster(view, { signal }) {
  const content = h("div.stack");
  fill(view, heading("Cluster"), content);
  const show = (status) => refill(content, nodes(status), shards(status), backup(status));
  const fail = (error) => fill(content, problem(error.message));
  every(REFRESH_MILLISECONDS, signal, () => api.status().then(show, fail));
}
