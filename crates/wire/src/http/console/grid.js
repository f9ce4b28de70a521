// A statement's rows, each value shown as its own type.

import { ask, h, table } from "./dom.js";
import { size } from "./format.js";

const LONGEST_CELL = 80;
const LONGEST_BLOB = 16;

/** A text that is too long for a cell opens in a dialog. */
export function excerpt(title, text) {
  if (text == null || (text.length <= LONGEST_CELL && !text.includes("\n"))) return text;
  const onclick = () => ask(title, h("pre.whole", {}, text));
  const start = Array.from(text.slice(0, 2 * LONGEST_CELL)).slice(0, LONGEST_CELL).join("");
  return h("button.excerpt", { onclick, title: "Show all" }, `${start.replace(/\s+/g, " ")}…`);
}

function blob(base64) {
  const bytes = atob(base64);
  const digits = (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0");
  const hex = Array.from(bytes.slice(0, LONGEST_BLOB), digits).join("");
  return bytes.length > LONGEST_BLOB ? `x'${hex}…' (${size(bytes.length)})` : `x'${hex}'`;
}

function cell(title, { type, value, base64 }) {
  switch (type) {
    case "null":
      return h("span.special", {}, "NULL");
    case "blob":
      return h("span.special", {}, blob(base64));
    case "float":
      return Number.isInteger(value) ? value.toFixed(1) : String(value);
    default:
      return excerpt(title, value);
  }
}

export function grid({ columns, rows }) {
  const column = ({ name }, index) => {
    const isNumeric = rows.every((row) => !["text", "blob"].includes(row[index].type));
    return [name, (number) => cell(name, rows[number][index]), isNumeric ? "number" : null];
  };
  const ordinal = ["", (number) => String(number + 1), "ordinal"];
  return h("div.grid", {}, table([ordinal, ...columns.map(column)], [...rows.keys()]));
}
