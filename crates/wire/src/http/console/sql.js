// Reads SQL just well enough to colour it, and to tell where a statement ends and what it can do.

import { h } from "./dom.js";

const KINDS = {
  comment: /--[^\n]*|\/\*[^]*?(?:\*\/|$)/,
  string: /[xX]?'[^']*(?:'|$)/,
  name: /"[^"]*(?:"|$)|`[^`]*(?:`|$)|\[[^\]]*(?:\]|$)/,
  number: /\d[\w.]*/,
  word: /[\w$\u0080-\uffff]+/,
  space: /[ \t\n\f\r]+/,
  symbol: /[^]/,
};
const TOKEN = new RegExp(Object.values(KINDS).map(({ source }) => `(${source})`).join("|"), "g");
const KEYWORDS = new Set(
  `ADD AFTER ALL ALTER ANALYZE AND AS ASC AUTOINCREMENT BEFORE BEGIN BETWEEN BY CASCADE CASE CAST CHECK
   COLLATE COLUMN COMMIT CONCURRENT CONFLICT CONSTRAINT CREATE CROSS DATABASE DEFAULT DELETE DESC
   DISTINCT DO DROP ELSE END EXCEPT EXISTS EXPLAIN FILTER FOR FOREIGN FROM GLOB GRANT GROUP HAVING IF
   IMMEDIATE IN INDEX INNER INSERT INTERSECT INTO IS JOIN KEY KILL LEFT LIKE LIMIT MATCH NOT NOTHING NULL
   OF OFFSET ON OR ORDER OUTER OVER PARTITION PRAGMA PRIMARY RECURSIVE REFERENCES RELEASE RENAME REPLACE
   RETURNING REVOKE ROLLBACK SAVEPOINT SELECT SET SHOW STRICT TABLE TEMP THEN TO TRIGGER UNION UNIQUE
   UPDATE USING VACUUM VALUES VIEW VIRTUAL WHEN WHERE WINDOW WITH WITHOUT`.split(/\s+/),
);
const TRIGGER = /^(EXPLAIN (QUERY PLAN )?)?CREATE (TEMP |TEMPORARY )?TRIGGER\b/;
/** Longer text is left plain, so that typing stays quick. */
export const LONGEST_COLOURED = 50_000;

function* tokens(sql) {
  const kinds = Object.keys(KINDS);
  for (const match of sql.matchAll(TOKEN)) {
    const kind = kinds.find((_, group) => match[group + 1] !== undefined);
    yield { kind, text: match[0], start: match.index };
  }
}

export function coloured(sql) {
  if (sql.length > LONGEST_COLOURED) return sql;
  return Array.from(tokens(sql), ({ kind, text }) => {
    if (kind === "word" && KEYWORDS.has(text.toUpperCase())) return h("span.sql-keyword", {}, text);
    return ["comment", "string", "number"].includes(kind) ? h(`span.sql-${kind}`, {}, text) : text;
  });
}

/** A trigger has semicolons of its own, and ends only at `; END;`. */
export function statements(script) {
  const found = [];
  let start = 0;
  let words = [];
  for (const token of tokens(script)) {
    if (token.kind === "space" || token.kind === "comment") continue;
    if (words.length === 0) start = token.start;
    const isInTrigger = () =>
      TRIGGER.test(words.slice(0, 6).join(" ")) && words.slice(-2).join(" ") !== "; END";
    if (token.text !== ";" || isInTrigger()) {
      words.push(token.text.toUpperCase());
    } else if (words.length > 0) {
      found.push(script.slice(start, token.start));
      words = [];
    }
  }
  return words.length > 0 ? [...found, script.slice(start)] : found;
}

/** What a statement can do: `read`, `begin`, `commit`, change `rows`, or make some `other` change. */
export function effectOf(sql) {
  const words = Array.from(tokens(sql)).filter(({ kind }) => kind === "word").map(({ text }) => text.toUpperCase());
  const [first] = words;
  if (["BEGIN", "SAVEPOINT"].includes(first)) return "begin";
  if (["COMMIT", "END", "RELEASE"].includes(first)) return "commit";
  const changesRows = (word) => ["INSERT", "UPDATE", "DELETE", "REPLACE"].includes(word);
  if (first === "WITH" ? words.some(changesRows) : changesRows(first)) return "rows";
  return ["SELECT", "VALUES", "WITH", "EXPLAIN", "SHOW"].includes(first) ? "read" : "other";
}

export const quoteName = (name) => `"${name.replaceAll('"', '""')}"`;
