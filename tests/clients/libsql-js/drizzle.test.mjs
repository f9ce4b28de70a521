import assert from "node:assert/strict";
import test from "node:test";
import { createClient } from "@libsql/client";
import { count, eq, relations } from "drizzle-orm";
import { drizzle } from "drizzle-orm/libsql";
import { migrate } from "drizzle-orm/libsql/migrator";
import { blob, integer, sqliteTable, text } from "drizzle-orm/sqlite-core";

const authors = sqliteTable("authors", {
  id: integer().primaryKey({ autoIncrement: true }),
  name: text().notNull().unique(),
});
const posts = sqliteTable("posts", {
  id: integer().primaryKey(),
  authorId: integer("author_id").notNull().references(() => authors.id, { onDelete: "cascade" }),
  title: text().notNull(),
  isDraft: integer("is_draft", { mode: "boolean" }).notNull().default(true),
  writtenAt: integer("written_at", { mode: "timestamp" }),
  tags: text({ mode: "json" }),
  cover: blob({ mode: "buffer" }),
});
const schema = {
  authors,
  posts,
  authorsRelations: relations(authors, ({ many }) => ({ posts: many(posts) })),
  postsRelations: relations(posts, ({ one }) => ({
    author: one(authors, { fields: [posts.authorId], references: [authors.id] }),
  })),
};
const db = drizzle(createClient({ url: process.env.HTTP_URL }), { schema });

test("migrations run once, and rebuilding a table keeps its children", async () => {
  await migrate(db, { migrationsFolder: "migrations" });
  await migrate(db, { migrationsFolder: "migrations" });
  const found = await db.query.authors.findMany({ with: { posts: { columns: { title: true } } } });
  assert.deepEqual(found, [{ id: 1, name: "first", posts: [{ title: "kept" }] }]);
});

test("typed columns there and back", async () => {
  const post = {
    id: 7,
    authorId: 1,
    title: "é",
    isDraft: false,
    writtenAt: new Date("2020-02-29T12:00:00Z"),
    tags: ["a", { b: 1 }],
    cover: Buffer.from([0, 255]),
  };
  assert.deepEqual(await db.insert(posts).values(post).returning(), [post]);
  assert.deepEqual(await db.select().from(posts).where(eq(posts.id, 7)).limit(1), [post]);
});

test("a nested transaction rolls back alone", async () => {
  await db.transaction(async (outer) => {
    await outer.insert(authors).values({ name: "second" });
    const inner = outer.transaction((tx) => tx.insert(authors).values([{ name: "third" }, { name: "first" }]));
    await assert.rejects(inner, (error) => error.cause.code === "SQLITE_CONSTRAINT");
  });
  const names = await db.select({ name: authors.name }).from(authors).orderBy(authors.id);
  assert.deepEqual(names, [{ name: "first" }, { name: "second" }]);
});

test("foreign keys are on again after the migration", async () => {
  const [, left] = await db.batch([db.delete(authors), db.select({ n: count() }).from(posts)]);
  assert.deepEqual(left, [{ n: 0 }]);
});
