\pset null NULL
CREATE TABLE kinds(b BOOLEAN, s SMALLINT, i INTEGER, r REAL, n NUMERIC, t TEXT, x BLOB,
                   d DATE, ts TIMESTAMP, tz TIMESTAMPTZ, u UUID, j JSON);
INSERT INTO kinds VALUES (true, -1, 9223372036854775807, 0.1, 12.5, 'naïve', x'00ff', '2026-01-31',
                          '2026-01-31T12:00:00', '2026-01-31 12:00:00+01:00',
                          '00112233-4455-6677-8899-aabbccddeeff', '{"a":1}');
INSERT INTO kinds DEFAULT VALUES;
SELECT * FROM kinds;

CREATE TABLE people(id INTEGER PRIMARY KEY, name TEXT NOT NULL);
BEGIN;
INSERT INTO people VALUES (1, 'rolled back');
INSERT INTO people VALUES (1, 'twice');
\echo :SQLSTATE
SELECT 1;
COMMIT;

\set ON_ERROR_ROLLBACK on
BEGIN;
INSERT INTO people VALUES (1, 'one');
SELECT id FROM people WHERE ORDER BY id;
COMMIT;

COPY people FROM STDIN;
2	tab\there
3	three
\.
\copy people FROM 'saved.csv' WITH (FORMAT csv, HEADER, DELIMITER ';')
\copy people TO STDOUT CSV HEADER
COPY people FROM STDIN CSV;
6,six
seven,7
\.

\set FETCH_COUNT 2
SELECT id FROM people;
\unset FETCH_COUNT
SELECT count(*), sum(id) FROM people;
