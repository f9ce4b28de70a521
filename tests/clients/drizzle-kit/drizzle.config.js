export default {
  dialect: "turso",
  schema: "./schema.mjs",
  out: "./migrations",
  dbCredentials: { url: process.env.HTTP_URL, authToken: "unused" },
  tablesFilter: ["authors", "posts", "comments", "tags", "uses"],
};
