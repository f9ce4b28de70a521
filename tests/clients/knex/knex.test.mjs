// Knex over node-postgres: its migrator locks by updating a row, and looks for its tables in information_schema.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import Knex from "knex";

function connect() {
  const knex = Knex({ client: "pg", connection: {}, log: { warn() {} } });
  after(() => knex.destroy());
  return knex;
}
const [knex, other] = [connect(), connect()];

test("two migrators at once apply each migration once", async () => {
  await knex.migrate.up();
  const results = await Promise.allSettled([knex.migrate.latest(), other.migrate.latest()]);
  assert.deepEqual(results.flatMap(({ value }) => value?.[1] ?? []), ["2_seed.cjs", "3_alter.cjs"]);
  assert.equal(await knex.migrate.currentVersion(), "3");
  assert.deepEqual(await knex("orders").orderBy("id").select("total", "remark"), [
    { total: "20.00", remark: null },
    { total: "0.10", remark: "gift" },
  ]);
});

test("the schema can be read", async () => {
  assert.deepEqual([await knex.schema.hasTable("users"), await knex.schema.hasTable("none")], [true, false]);
  assert.deepEqual([await knex.schema.hasColumn("orders", "remark"), await knex.schema.hasColumn("orders", "note")], [true, false]);
  const { name, born } = await knex("users").columnInfo();
  assert.deepEqual([name.nullable, born.nullable, born.type], [false, true, "date"]);
});

test("queries", async () => {
  const started = Date.now();
  const [bo] = await knex("users").insert({ email: "bo@example.com", profile: { city: "Oslo" } }).returning("*");
  assert.deepEqual([bo.id, bo.name, bo.admin, bo.plan, bo.profile], ["2", "anonymous", false, "free", { city: "Oslo" }]);
  assert.match(bo.token, /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/);
  assert.ok(Math.abs(bo.created_at - started) < 60_000);

  await knex("users").insert({ email: "bo@example.com", admin: true }).onConflict("email").merge(["admin"]);
  assert.deepEqual(await knex("users").where({ admin: true }).whereILike("email", "BO%").pluck("id"), ["2"]);
  assert.deepEqual(await knex("users").whereJsonSupersetOf("profile", { city: "Oslo" }).pluck("id"), ["2"]);
  assert.deepEqual(await knex("users").whereRaw("id = any(?)", [[1, 7]]).pluck("id"), ["1"]);
  const spent = knex("users").join("orders", "users.id", "user_id").groupBy("name").select("name").sum("total as sum").count("* as count");
  assert.deepEqual(await spent, [{ name: "Ada", sum: "20.10", count: "2" }]);
  await assert.rejects(knex("orders").insert({ user_id: 9 }), { code: "23503", constraint: "orders_user_id_foreign" });
  await assert.rejects(knex("users").update({ plan: "gold" }), { code: "23514", constraint: "users_plan_check" });
});

test("FOR UPDATE loses no update", async () => {
  const visit = () =>
    knex.transaction(async (trx) => {
      const { visits } = await trx("users").where({ id: 1 }).forUpdate().first();
      await trx("users").where({ id: 1 }).update({ visits: Number(visits) + 1, updated_at: knex.fn.now() });
    });
  await Promise.all(Array.from({ length: 20 }, visit));
  assert.deepEqual((await knex("users").where({ id: 1 }).pluck("visits")).map(Number), [20]);
});

test("every migration rolls back", async () => {
  await knex.migrate.rollback(undefined, true);
  assert.equal(await knex.migrate.currentVersion(), "none");
  assert.equal(await knex.schema.hasTable("users"), false);
});
