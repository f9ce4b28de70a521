SELECT 'a;''b', "name", [price], `id`, x'3b', 1.5e-3, 0x1F, 1_000 /* ; */ FROM item; ; SELECT 2 -- ;
SELECT ?2, :a, @b, $c(;), $1, '$1' FROM item WHERE name LIKE $2 ESCAPE '\' LIMIT ? OFFSET ?
CREATE TEMP TRIGGER r AFTER INSERT ON item BEGIN SELECT CASE WHEN new.id THEN '::' END; DELETE FROM tag; END; SELECT 1
EXPLAIN QUERY PLAN CREATE TRIGGER r BEFORE UPDATE OF id ON item WHEN old.sold BEGIN SELECT RAISE(ABORT, 'no'); END
SELECT id::text, item.name::int, -price::float8 AS p, (id + 1)::text::int8, 'now()' FROM main.item
SELECT count(*)::text, sum(id) FILTER (WHERE id > 0) OVER w::numeric(5, 2) FROM item WINDOW w AS (ORDER BY at)
SELECT CASE WHEN sold THEN 'a::int' ELSE name END::varchar(9), (SELECT id::pg_catalog.int4 FROM tag)::double precision FROM item
SELECT '\x00ff'::bytea, 't'::boolean, '2026-01-31T01:00+02:00'::timestamptz, '-1'::int, NULL::uuid, at::date FROM item
INSERT INTO item(id, at) VALUES ($2::INTEGER, $1::TIMESTAMP(3) WITHOUT TIME ZONE) RETURNING id::text, *
INSERT INTO item AS i(id) SELECT $1 WHERE true ON CONFLICT(id) DO UPDATE SET sold = $2 WHERE excluded.price > $3
UPDATE item SET (name, at) = ($1, now()) FROM tag t WHERE t.cost BETWEEN $2 AND $3 AND item.id IN ($4, 1)
DELETE FROM item WHERE NOT EXISTS (SELECT 1 FROM summary WHERE n IS DISTINCT FROM $1) RETURNING coalesce(name, $2)
SELECT current_schema(), current_catalog, current_user AS me, current_database() || 'version()', pg_catalog.version()
SELECT s.i, 'generate_series(1, 2)' FROM item, generate_series(5, max(1, 0), -2) s(i) JOIN generate_series(1, 3) AS n ON i = n
WITH RECURSIVE version(current_user) AS NOT MATERIALIZED (VALUES (1) UNION ALL SELECT 2 FROM version) SELECT current_user FROM version
WITH generate_series(a, b) AS (VALUES (1, 2)), now AS (SELECT 1) SELECT 1 IN now, 2 session_user FROM generate_series
SELECT * FROM (SELECT 1 a, 'x' b) NATURAL LEFT JOIN (item JOIN tag USING (id)) AS j GROUP BY 1 HAVING min(a) ORDER BY b COLLATE nocase DESC
SELECT iif(sold, $1, abs(price)), CAST($2 AS TEXT), loose ->> '$.a', json_each.* FROM item, json_each($3) EXCEPT SELECT 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
SELECT highlight(doc, 0, '[', ']'), rank FROM doc WHERE doc MATCH $1
CREATE TABLE now(current_user, n REFERENCES version(now), at DEFAULT (now()), CHECK (n > 0)) WITH (fillfactor = 100)
CREATE VIEW version(a) AS SELECT 1; CREATE INDEX now ON item(name) WHERE sold; CREATE VIRTUAL TABLE f USING fts4(a now(), $1)
ALTER TABLE main.item ADD CONSTRAINT k PRIMARY KEY (id, "name"); ALTER TABLE item ADD UNIQUE (name); ALTER TABLE item ADD now
TRUNCATE TABLE item, "Tag"; DROP TABLE IF EXISTS item, main.tag; VACUUM ANALYZE item; VACUUM main
BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY; START TRANSACTION READ WRITE; SAVEPOINT s; ROLLBACK TO s; COMMIT WORK; ABORT
SET LOCAL search_path TO a, 'b'; SET TIME ZONE 'UTC'; SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY; RESET ALL; SHOW server_version
DECLARE c BINARY NO SCROLL CURSOR FOR SELECT 1; FETCH FORWARD 5 FROM c; MOVE ALL IN c; CLOSE c; DEALLOCATE PREPARE ALL; DISCARD ALL; UNLISTEN *
COPY public.item(id, name) FROM STDIN WITH (FORMAT csv, HEADER MATCH, DELIMITER E'\t', FORCE_NULL (id)); COPY (SELECT (1)) TO STDOUT BINARY
SELECT DISTINCT ON (name, 2) *, id + 1 FROM public.item i WHERE name ILIKE E'a\\%' OR name ~ $$^a$$ ORDER BY name, price DESC NULLS LAST LIMIT ALL OFFSET 1 FOR UPDATE SKIP LOCKED
(SELECT id FROM item ORDER BY 1 FETCH FIRST 2 ROWS ONLY) UNION (VALUES (1), (2)) ORDER BY 1
SELECT unnest(ARRAY[1, 2]), (ARRAY(SELECT id FROM item))[1], v.b FROM (VALUES (1, 'a')) AS v(a, b), LATERAL unnest('{1}'::int[]) WITH ORDINALITY u(x, n) WHERE a = ANY($1)
SELECT extract(year FROM at), at AT TIME ZONE 'UTC' - interval '1' day, date '2026-01-31' + 1, trim(BOTH 'a' FROM name), position('a' IN name) FROM item WHERE at > '2026-01-31T10:00+02'
SELECT json_agg(i ORDER BY at), loose::jsonb @> '{"a": 1}', loose::jsonb ?| ARRAY['a'], sum(price::numeric(9, 2) / 4) FROM item i GROUP BY sold
INSERT INTO item VALUES (DEFAULT, 'a', 1, 'true', '2026-01-31', NULL); UPDATE ONLY item i SET at = DEFAULT RETURNING i.*; DELETE FROM item USING tag WHERE tag.id = item.id
SELECT id NOT NULL, name NOT LIKE 'a' ESCAPE 'b', ~id << 2, id ISNULL, 'item'.id offset, item.rowid window, count(ALL id) filter FROM item NOT INDEXED CROSS JOIN doc LIMIT 1, 2
