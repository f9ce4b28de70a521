exports.up = async (knex) => {
  const [{ id }] = await knex("users").insert({ email: "ada@example.com", name: "Ada" }).returning("id");
  await knex("orders").insert([{ user_id: id, total: 19.999 }, { user_id: id, total: 0.1, note: "gift" }]);
};

exports.down = (knex) => knex("users").del();
