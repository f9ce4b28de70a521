// Builds elements. A string is always a text node, so stored text cannot become markup.

function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** `name` is a tag with any classes, such as `div.card.wide`. */
export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = furnish(document.createElement(tag), attributes, children);
  if (classes.length > 0) element.classList.add(...classes);
  return element;
}

export function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children. Lists are flattened, and `false`, `null` and `undefined` are left out. */
export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) fragment.append(child);
  }
  element.replaceChildren(fragment);
  return element;
}

/** Like `fill`, but leaves alone what the user is pressing, selecting or has reached by keyboard. */
export function refill(element, ...children) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && element.contains(selection.anchorNode);
  if (!isSelected && !element.querySelector(":active, :focus-visible")) fill(element, children);
}

/**
 * For what must not be done twice by accident. It ignores a key that is held and the second half of a double
 * click, which may also land on a button that has taken the first one's place.
 */
export function button(name, label, action) {
  const onkeydown = (event) => event.repeat && event.key === "Enter" && event.preventDefault();
  return h(name, { onclick: (event) => event.detail < 2 && action(), onkeydown }, label);
}

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);
export const problem = (message) => h("p.notice.bad", { role: "alert" }, message);
export const caution = (...content) => h("p.notice.warn", { role: "alert" }, content);
export const empty = (title, ...advice) =>
  h("div.empty", {}, h("strong", {}, title), h("p", {}, advice));
export const card = (title, ...children) =>
  h("section.card", { "aria-label": title }, h("h2", {}, title), children);
export const heading = (title, ...tools) =>
  h("header.heading", {}, h("h1", {}, title), h("div.tools", {}, tools));

/** Each column is a title, a function from an item to its cell, and perhaps a class. */
export function table(columns, items) {
  const head = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const row = (item) => columns.map(([, cell, kind]) => h("td", { class: kind }, cell(item)));
  const body = h("tbody", {}, items.map((item) => h("tr", {}, row(item))));
  return h("div.scroller", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), body));
}

/** Resolves to whether the user chose `action`. Without one, the dialog only informs. `signal` cancels it. */
export function ask(title, content, action, signal) {
  const buttons = [
    button("button", action ? "Cancel" : "Close", () => dialog.close("")),
    action && button("button.danger", action, () => dialog.close("yes")),
  ];
  const parts = [h("h2", {}, title), content, h("footer", {}, buttons)];
  const dialog = h("dialog", { "aria-label": title }, parts);
  document.body.append(dialog);
  dialog.showModal();
  signal?.addEventListener("abort", () => dialog.close(""));
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/** Runs `work` again and again, never twice at once, while the tab is seen and until `signal` aborts. */
export async function every(milliseconds, signal, work) {
  while (!signal.aborted) {
    if (!document.hidden) await work();
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

/** The address of a page of the console. */
export function link(page, parameters) {
  return parameters ? `#${page}?${new URLSearchParams(parameters)}` : `#${page}`;
}
