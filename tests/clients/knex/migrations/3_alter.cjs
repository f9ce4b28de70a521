exports.up = (knex) =>
  knex.schema
    .alterTable("users", (table) => {
      table.string("name", 200).notNullable().defaultTo("anonymous").alter();
      table.date("born");
      table.integer("visits").defaultTo(0);
    })
    .alterTable("orders", (table) => table.renameColumn("note", "remark"));

exports.down = (knex) =>
  knex.schema
    .alterTable("orders", (table) => table.renameColumn("remark", "note"))
    .alterTable("users", (table) => {
      table.dropColumns("born", "visits");
      table.dropUnique(["email"]);
      table.setNullable("name");
    });
