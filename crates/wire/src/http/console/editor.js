// A text area whose own text is clear, over a coloured copy of it.

import { fill, h } from "./dom.js";
import { coloured } from "./sql.js";

export function editor(onRun) {
  const copy = h("pre", { "aria-hidden": "true" });
  // The copy sets the height, and a last line that is empty would have none.
  const paint = () => fill(copy, coloured(input.value), "\n");
  const input = h("textarea", {
    "aria-label": "SQL",
    placeholder: "SELECT name FROM sqlite_schema;",
    spellcheck: "false",
    autocapitalize: "off",
    oninput: paint,
    onkeydown(event) {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      onRun();
    },
  });
  return {
    element: h("div.editor", {}, h("div", {}, copy, input)),
    focus: () => input.focus(),
    /** The selection, or else all of it. */
    chosen: () => input.value.slice(input.selectionStart, input.selectionEnd) || input.value,
    /** Adds `sql` after what is there, and selects it. */
    add(sql) {
      const before = input.value.trimEnd();
      input.value = before ? `${before}\n\n${sql}` : sql;
      if (before) input.setSelectionRange(input.value.length - sql.length, input.value.length);
      paint();
    },
  };
}
