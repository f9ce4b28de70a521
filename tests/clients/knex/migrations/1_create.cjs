exports.up = (knex) =>
  knex.schema
    .createTable("users", (table) => {
      table.increments();
      table.string("email").notNullable().unique();
      table.string("name", 50);
      table.boolean("admin").notNullable().defaultTo(false);
      table.enu("plan", ["free", "paid"]).defaultTo("free");
      table.uuid("token").defaultTo(knex.fn.uuid());
      table.jsonb("profile");
      table.timestamps(true, true);
    })
    .createTable("orders", (table) => {
      table.bigIncrements();
      table.integer("user_id").notNullable().references("users.id").onDelete("CASCADE").index();
      table.decimal("total", 10, 2);
      table.text("note");
    });

exports.down = (knex) => knex.schema.dropTable("orders").dropTableIfExists("users");
