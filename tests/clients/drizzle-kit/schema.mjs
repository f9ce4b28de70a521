import { sql } from "drizzle-orm";
import { check, integer, sqliteTable, text } from "drizzle-orm/sqlite-core";

// Another VERSION has other checks, for which drizzle-kit rebuilds both parents.
const version = process.env.VERSION;
const checks = (name) => () => [check(`${name}_${version}`, sql.raw(`id > -${version}`))];
const childOf = (parent) => integer().references(() => parent.id, { onDelete: "cascade" });

export const authors = sqliteTable("authors", { id: integer().primaryKey() }, checks("authors"));
export const posts = sqliteTable("posts", { id: integer().primaryKey(), author: childOf(authors) }, checks("posts"));
export const comments = sqliteTable("comments", { id: integer().primaryKey(), post: childOf(posts) });

// When a column's own definition changes, drizzle-kit sends libSQL's ALTER COLUMN … TO.
const strict = Boolean(process.env.STRICT);
export const tags = sqliteTable("tags", {
  id: integer().primaryKey({ autoIncrement: true }),
  name: (strict ? text().notNull().default("new") : text()).unique(),
  weight: strict ? integer() : text(),
});
export const uses = sqliteTable("uses", { tag: childOf(tags) });
