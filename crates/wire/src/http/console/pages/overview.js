// How this node is doing: the figures of the moment, and charts of the last minutes.

import { Chart } from "../chart.js";
import { fill, h, heading, link, refill } from "../dom.js";
import { amount, counted, duration, integer, size } from "../format.js";

const CHARTS = [
  {
    title: "Throughput",
    unit: "per second",
    series: { reads: "Reads", writes: "Writes", cache: "Cache", other: "Other" },
    format: amount,
    least: 10,
  },
  {
    title: "Statement latency",
    unit: "before the log's sync",
    series: { median: "Median", tail: "99th percentile" },
    format: duration,
    least: 1e-5,
  },
  {
    title: "Log sync",
    unit: "time to reach the disk",
    series: { syncMedian: "Median", syncTail: "99th percentile" },
    format: duration,
    least: 1e-4,
  },
  {
    title: "Replication lag",
    unit: "entries",
    series: { applyLag: "This node", memberLag: "Furthest follower" },
    format: amount,
    least: 10,
  },
  {
    title: "Backup lag",
    unit: "the oldest commit not shipped",
    series: { backupLag: "Age" },
    format: duration,
    least: 2,
    absence: (reading) => reading.max("backup_lag_seconds") == null && "No backup is kept. See --backup.",
  },
  {
    title: "Memory",
    unit: "resident, with mapped files",
    series: { memory: "Process", pageMemory: "New pages" },
    format: size,
    least: 1 << 20,
    base: 1024,
  },
];

const FAULTS = {
  halted: "This node has stopped serving",
  data_folder: "The data folder is gone or read-only",
  disk_hangs: "The disk hangs",
  disk_full: "The disk is full",
  disk_nearly_full: "The disk is nearly full",
  log: "This node cannot write its log",
  checkpoint: "Checkpoints fail",
  damage: "A database has damaged pages",
};

function tiles(point, reading) {
  const tile = (name, value, note) =>
    h("div.card.tile", {}, h("h2", {}, name), h("strong", {}, value), h("small", {}, note));
  const total = point.reads == null ? null : point.reads + point.writes + point.cache + point.other;
  const whole = (rate) => integer(rate == null ? null : Math.round(rate));
  return [
    tile("Requests", whole(total), "per second"),
    tile("Commits", whole(point.commits), "per second"),
    tile("Latency", duration(point.tail), "99th percentile"),
    tile("Errors", amount(point.errors), `per second, ${integer(reading.sum("errors_total"))} in all`),
    tile("Connections", integer(reading.sum("connections")), `of ${integer(reading.sum("max_connections"))}`),
    tile("Databases", integer(reading.sum("databases")), `in ${counted(reading.all("shard_term").length, "shard")}`),
    tile("Disk", size(reading.sum("disk_room_bytes")), `left of ${size(reading.sum("disk_total_bytes"))}`),
  ];
}

function warnings(reading) {
  const named = (name, value, label) =>
    [...new Set(reading.all(name).filter((one) => one.value === value).map((one) => one[label]))];
  const found = [
    ["No leader for shard", named("shard_has_leader", 0, "shard")],
    ["No word from node", named("member_up", 0, "member")],
    ["The backup is failing for shard", named("backup_failing", 1, "shard")],
  ];
  const texts = found.filter(([, names]) => names.length > 0).map(([what, names]) => `${what} ${names.join(", ")}`);
  const notice = (text) => h("p.notice.bad", {}, `${text}. `, h("a", { href: link("cluster") }, "Details"));
  const faults = named("fault", 1, "kind").map((kind) => FAULTS[kind]);
  const repaired = reading.sum("pages_repaired_total");
  const repairs = repaired > 0 ? [h("p.notice", {}, `This node has repaired ${counted(repaired, "damaged page")} since it started.`)] : [];
  return [...[...faults, ...texts].map(notice), ...repairs];
}

export default function overview(view, { history, signal }) {
  const charts = CHARTS.map((options) => new Chart(options));
  const [notices, figures] = [h("div"), h("div.tiles")];
  const live = h("span.hint", {}, "This node, every second");
  fill(view, heading("Overview", live), notices, figures, h("div.charts", {}, charts.map((one) => one.element)));
  function draw() {
    const { points, latest } = history;
    charts.forEach((chart, index) => chart.draw(points, latest && CHARTS[index].absence?.(latest)));
    if (!latest) return;
    refill(notices, warnings(latest));
    refill(figures, tiles(points.at(-1), latest));
  }
  history.addEventListener("change", draw, { signal });
  addEventListener("resize", draw, { signal });
  draw();
}
