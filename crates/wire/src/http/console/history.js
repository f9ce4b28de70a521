// The last minutes of /metrics, as rates and quantiles. The server keeps only totals.

const KEPT_MILLISECONDS = 5 * 60_000;
/** Readings that are further apart than this are not joined. */
const LONGEST_GAP_MILLISECONDS = 15_000;

/** One reading of /metrics. Names are given without `dolerite_`. */
class Reading {
  #samples = new Map();

  constructor(text) {
    this.time = Date.now();
    for (const [, name, labels = "", value] of text.matchAll(/^(?:dolerite_)?(\w+)(\{.*\})? (\S+)$/gm)) {
      const pairs = Array.from(labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g), (pair) => pair.slice(1));
      if (!this.#samples.has(name)) this.#samples.set(name, []);
      this.#samples.get(name).push({ ...Object.fromEntries(pairs), value: Number(value) });
    }
  }

  all(name) {
    return this.#samples.get(name) ?? [];
  }

  /** `kinds` narrows it to samples whose label `kind` is one of them. */
  sum(name, kinds) {
    const chosen = this.all(name).filter(({ kind }) => !kinds || kinds.includes(kind));
    return chosen.reduce((sum, { value }) => sum + value, 0);
  }

  max(name) {
    const values = this.all(name).map(({ value }) => value);
    return values.length > 0 ? Math.max(...values) : null;
  }
}

/** Of what a histogram gained between two readings. Within a bucket, times are taken to be spread evenly. */
function quantile(fraction, name, before, now) {
  const counts = new Map();
  for (const [reading, sign] of [[now, 1], [before, -1]]) {
    for (const { le, value } of reading.all(`${name}_bucket`)) {
      counts.set(le, (counts.get(le) ?? 0) + sign * value);
    }
  }
  const rank = fraction * counts.get("+Inf");
  if (!(rank > 0)) return null;
  let [lower, below] = [0, 0];
  for (const [le, count] of counts) {
    if (le === "+Inf") break;
    if (count >= rank) return lower + ((Number(le) - lower) * (rank - below)) / (count - below);
    [lower, below] = [Number(le), count];
  }
  return lower;
}

function pointBetween(before, now) {
  const seconds = (now.time - before.time) / 1000;
  const rate = (...what) => (now.sum(...what) - before.sum(...what)) / seconds;
  const statements = (...kinds) => rate("statements_total", kinds);
  return {
    time: now.time,
    reads: statements("select"),
    writes: statements("insert", "update", "delete"),
    other: statements("transaction", "schema", "other", "jobs"),
    cache: rate("cache_commands_total"),
    commits: rate("commits_total"),
    errors: rate("errors_total"),
    median: quantile(0.5, "statement_duration_seconds", before, now),
    tail: quantile(0.99, "statement_duration_seconds", before, now),
    syncMedian: quantile(0.5, "log_sync_duration_seconds", before, now),
    syncTail: quantile(0.99, "log_sync_duration_seconds", before, now),
    applyLag: now.max("shard_apply_lag_entries"),
    memberLag: now.max("member_lag_entries"),
    backupLag: now.max("backup_lag_seconds"),
    memory: now.max("process_resident_memory_bytes"),
    pageMemory: now.sum("page_memory_bytes"),
  };
}

/** Announces `change` after each reading. A point that has only a time is a break in the lines. */
export class History extends EventTarget {
  points = [];
  latest = null;

  add(text) {
    const [before, now] = [this.latest, new Reading(text)];
    // The totals start again when the server does.
    const isRestarted = ["statements_total", "connections_accepted_total"].some(
      (total) => before && now.sum(total) < before.sum(total),
    );
    const follows = before && !isRestarted && now.time - before.time < LONGEST_GAP_MILLISECONDS;
    this.points = this.points.filter(({ time }) => now.time - time <= KEPT_MILLISECONDS);
    this.points.push(follows ? pointBetween(before, now) : { time: now.time });
    this.latest = now;
    this.dispatchEvent(new Event("change"));
  }

  /** A reading has failed. */
  interrupt() {
    this.latest = null;
  }
}
