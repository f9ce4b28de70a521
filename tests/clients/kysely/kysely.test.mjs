// Kysely over node-postgres: its migrator takes an advisory lock, and reads the tables from pg_catalog.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Kysely, Migrator, NO_MIGRATIONS, PostgresDialect, sql } from "kysely";
import { jsonArrayFrom } from "kysely/helpers/postgres";
import pg from "pg";

const db = new Kysely({ dialect: new PostgresDialect({ pool: new pg.Pool() }) });
after(() => db.destroy());

const migrations = {
  "1_create": {
    async up({ schema }) {
      await schema
        .createTable("person")
        .addColumn("id", "serial", (column) => column.primaryKey())
        .addColumn("name", "varchar(50)")
        .addColumn("created_at", "timestamp", (column) => column.defaultTo(sql`now()`).notNull())
        .execute();
      await schema
        .createTable("pet")
        .addColumn("id", "integer", (column) => column.generatedAlwaysAsIdentity().primaryKey())
        .addColumn("name", "varchar", (column) => column.notNull().unique())
        .addColumn("owner_id", "integer", (column) => column.references("person.id").onDelete("restrict").notNull())
        .execute();
      await schema.createIndex("pet_owner_id_index").on("pet").column("owner_id").execute();
    },
    async down({ schema }) {
      await schema.dropTable("pet").execute();
      await schema.dropTable("person").execute();
    },
  },
  "2_seed": {
    up: (db) => db.insertInto("person").values({ name: "Ada" }).execute(),
    down: (db) => db.deleteFrom("pet").execute(),
  },
  "3_alter": {
    up: ({ schema }) =>
      schema
        .alterTable("person")
        .alterColumn("name", (column) => column.setNotNull())
        .addColumn("active", "boolean", (column) => column.defaultTo(true))
        .execute(),
    down: ({ schema }) => schema.alterTable("person").dropColumn("active").execute(),
  },
};
const migrator = () => new Migrator({ db, provider: { getMigrations: async () => migrations } });

function applied({ error, results }) {
  assert.ifError(error);
  return results.map((result) => result.migrationName);
}

test("migrators at once apply each migration once", async () => {
  const outcomes = await Promise.all([1, 2, 3].map(() => migrator().migrateToLatest()));
  assert.deepEqual(outcomes.flatMap(applied), Object.keys(migrations));
  assert.deepEqual(await db.selectFrom("person").select(["id", "name", "active"]).execute(), [{ id: "1", name: "Ada", active: true }]);
});

test("the schema can be read", async () => {
  const tables = await db.introspection.getTables();
  assert.deepEqual(tables.map((table) => `${table.schema}.${table.name}`), ["public.person", "public.pet"]);
  assert.deepEqual(
    tables[0].columns.map((column) => [column.name, column.dataType, column.isNullable, column.isAutoIncrementing]),
    [
      ["id", "int8", false, true],
      ["name", "varchar", false, false],
      ["created_at", "timestamp", false, false],
      ["active", "bool", true, false],
    ],
  );
});

test("queries", async () => {
  await db.insertInto("person").values([{ name: "Bo", active: false }, { name: "Cy" }]).execute();
  await db.insertInto("pet").values([{ name: "Rex", owner_id: 1 }, { name: "Tom", owner_id: 1 }]).execute();
  const again = db.insertInto("pet").values({ name: "Tom", owner_id: 3 });
  await assert.rejects(again.execute(), { code: "23505", table: "pet", constraint: "pet_name_key" });
  await again.onConflict((on) => on.column("name").doUpdateSet((eb) => ({ owner_id: eb.ref("excluded.owner_id") }))).execute();

  const pets = (eb) => jsonArrayFrom(eb.selectFrom("pet").select("pet.name").whereRef("owner_id", "=", "person.id")).as("pets");
  assert.deepEqual(await db.selectFrom("person").select((eb) => ["name", pets(eb)]).where("active", "=", true).orderBy("id").execute(), [
    { name: "Ada", pets: [{ name: "Rex" }] },
    { name: "Cy", pets: [{ name: "Tom" }] },
  ]);
  await assert.rejects(db.deleteFrom("person").execute(), { table: "pet", constraint: "pet_owner_id_fkey" });
});

test("every migration rolls back", async () => {
  assert.deepEqual(applied(await migrator().migrateTo(NO_MIGRATIONS)), Object.keys(migrations).reverse());
  assert.deepEqual(await db.introspection.getTables(), []);
});
