// A text area whose own text is clear, over a coloured copy of it.

import { button, fill, h } from "./dom.js";
import { coloured } from "./sql.js";

/** `onChange` is called when the text or the selection changes. */
export function editor({ onRun, onChange }) {
  const copy = h("pre", { "aria-hidden": "true" });
  const input = h("textarea", {
    "aria-label": "SQL",
    placeholder: "SELECT name FROM sqlite_schema;",
    spellcheck: "false",
    autocapitalize: "off",
    oninput: paint,
    onselectionchange: onChange,
    onkeydown(event) {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      if (!event.repeat) onRun();
    },
  });
  const tools = h("span.aside");
  /** Texts that have made way for a link's, the latest last. */
  const earlier = [];
  let offered = null;
  const isUsersOwn = () => input.value.trim() !== "" && input.value !== offered;

  function paint() {
    // The copy sets the height, and a last line that is empty would have none.
    fill(copy, coloured(input.value), "\n");
    onChange();
  }
  function show(sql) {
    input.value = sql;
    paint();
    fill(tools, earlier.length > 0 && button("button", "Bring back earlier text", bringBack));
  }
  function bringBack() {
    if (isUsersOwn()) earlier.unshift(input.value);
    show(earlier.pop());
    input.focus();
  }
  const selection = () => input.value.slice(input.selectionStart, input.selectionEnd);
  return {
    element: h("div.editor", {}, h("div", {}, copy, input)),
    tools,
    focus: () => input.focus(),
    text: () => input.value,
    hasSelection: () => selection() !== "",
    /** The selection, or else all of it. */
    chosen: () => selection() || input.value,
    /** Shows `sql` alone, so that what was there cannot run with it. */
    offer(sql) {
      if (isUsersOwn()) earlier.push(input.value);
      show(sql);
      offered = input.value;
    },
  };
}
