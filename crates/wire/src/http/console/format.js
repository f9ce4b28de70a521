// Numbers as people read them.

const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const full = new Intl.NumberFormat("en");
const NONE = "–";

export const integer = (number) => (number == null ? NONE : full.format(number));
export const amount = (number) => (number == null ? NONE : brief.format(number));
export const counted = (number, noun) =>
  `${integer(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;

function scaled(number, units) {
  if (number == null) return NONE;
  if (number === 0) return "0";
  const [size, unit] = units.findLast(([size]) => number >= size) ?? units[0];
  return `${Number((number / size).toPrecision(3))} ${unit}`;
}

const TIMES = [[1e-6, "µs"], [1e-3, "ms"], [1, "s"], [60, "min"], [3600, "h"], [86400, "d"]];
const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, power) => [1024 ** power, unit]);

export const duration = (seconds) => scaled(seconds, TIMES);
export const size = (bytes) => scaled(bytes, SIZES);
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
