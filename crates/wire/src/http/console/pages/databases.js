// The databases that the user may read, and the schema of one.

import * as api from "../api.js";
import { badge, caution, empty, fill, h, heading, link, problem, table } from "../dom.js";
import { counted, integer, size } from "../format.js";
import { coloured, quoteName } from "../sql.js";

/** There may be tens of thousands. The filter finds the others. */
const MOST_LISTED = 200;
/** With more tables than this, each starts closed. */
const MOST_OPEN = 4;

const OBJECTS = `
  SELECT type, name, tbl_name AS owner, sql FROM sqlite_schema
  WHERE sql IS NOT NULL AND name NOT GLOB 'sqlite_*' ORDER BY name COLLATE NOCASE`;
const SIZE = "SELECT page_count * page_size AS bytes FROM pragma_page_count, pragma_page_size";
const COLUMNS = `
  SELECT c.name, c.type, c."notnull", c.dflt_value, c.pk, c.hidden,
         (SELECT "table" FROM pragma_foreign_key_list(?1) WHERE "from" = c.name) AS parent
  FROM pragma_table_xinfo(?1) AS c WHERE c.hidden != 1`;

export const noDatabase = () =>
  empty("No database to use", "A superuser can give you one with GRANT READ ON DATABASE.");

export const missingDatabase = (name) =>
  caution("There is no database ", h("strong", {}, name), ", or you may not use it. Choose another.");

/** The one with this name, and never another in its place. Without a name, `app` or else the first. */
export function chosenDatabase({ databases }, name) {
  const named = (wanted) => databases.find((one) => one.name === wanted);
  return name == null ? (named("app") ?? databases[0]) : named(name);
}

function columnTable(columns) {
  const notes = (column) => [
    column.pk !== "0" && badge("primary key", "accent"),
    column.notnull === "1" && badge("not null"),
    column.hidden !== "0" && badge("generated"),
    column.parent != null && badge(`→ ${column.parent}`),
  ];
  const layout = [
    ["Column", (column) => column.name, "code"],
    ["Type", (column) => column.type, "code"],
    ["Default", (column) => column.dflt_value, "code"],
    ["Constraints", notes],
  ];
  return table(layout, columns);
}

/** A table or a view, with its indexes and triggers. Its columns are fetched when it is opened. */
function relation(database, { name, type, sql }, parts, open) {
  const body = h("div");
  async function load() {
    const definition = [sql, ...parts.map((part) => part.sql)].join(";\n");
    const fail = (error) => problem(error.message);
    const columns = await api.query(database, COLUMNS, name).then(columnTable, fail);
    fill(body, columns, h("pre.definition", {}, coloured(`${definition};`)));
  }
  const href = link("sql", { database, sql: `SELECT * FROM ${quoteName(name)} LIMIT 100;` });
  const count = (kind) => parts.filter((part) => part.type === kind).length;
  const extras = [["index", "indexes"], ["trigger", "triggers"]].map(
    ([one, many]) => count(one) > 0 && badge(`${count(one)} ${count(one) > 1 ? many : one}`),
  );
  const title = [h("strong", {}, name), type === "view" && badge("view", "accent"), extras];
  const summary = h("summary", {}, title, h("a", { href }, "Query"));
  const ontoggle = (event) => event.target.open && load();
  return h("details.card", { open, ontoggle }, summary, body);
}

async function schema({ name, may_write }) {
  const [objects, [{ bytes }]] = await Promise.all([api.query(name, OBJECTS), api.query(name, SIZE)]);
  const isRelation = ({ type }) => type === "table" || type === "view";
  const relations = objects.filter(isRelation);
  const parts = Map.groupBy(objects.filter((one) => !isRelation(one)), (one) => one.owner.toLowerCase());
  const tables = relations.filter(({ type }) => type === "table").length;
  const facts = h("span.hint", {}, `${counted(tables, "table")} · ${size(Number(bytes))}`);
  const open = relations.length <= MOST_OPEN;
  const create = h("a", { href: link("sql", { database: name }) }, "SQL editor");
  return [
    h("div.subject", {}, h("h2", {}, name), facts, !may_write && badge("read only", "warn")),
    relations.map((one) => relation(name, one, parts.get(one.name.toLowerCase()) ?? [], open)),
    relations.length === 0 && h("div.card", {}, empty("No tables yet", "Create one in the ", create, ".")),
  ];
}

function chooser(all, chosen) {
  const list = h("nav", { "aria-label": "Databases" });
  const item = ({ name }) =>
    h("a", { href: link("databases", { name }), "aria-current": String(name === chosen?.name) }, name);
  function narrow() {
    const found = all.filter(({ name }) => name.toLowerCase().includes(filter.value.toLowerCase()));
    const more = found.length - MOST_LISTED;
    fill(list, found.slice(0, MOST_LISTED).map(item), more > 0 && h("p.hint", {}, `${integer(more)} more`));
  }
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: narrow });
  narrow();
  return h("div.card.chooser", {}, filter, list);
}

export default async function databases(view, { profile, parameters }) {
  const name = parameters.get("name");
  const chosen = chosenDatabase(profile, name);
  if (profile.databases.length === 0) return fill(view, heading("Databases"), noDatabase());
  const content = h("div.stack");
  fill(view, heading("Databases"), h("div.split", {}, chooser(profile.databases, chosen), content));
  fill(content, chosen ? await schema(chosen).catch((error) => problem(error.message)) : missingDatabase(name));
}
