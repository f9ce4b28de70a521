CREATE TABLE books (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    author_id INTEGER NOT NULL REFERENCES authors (id) ON DELETE CASCADE,
    title TEXT,
    price NUMERIC(10, 2)
);
CREATE INDEX ON books (author_id);
INSERT INTO books (author_id, title, price) VALUES (1, 'Notes', 19.999);
ALTER TABLE books ALTER COLUMN title SET NOT NULL;
ALTER TABLE authors ADD CONSTRAINT name_is_given CHECK (name <> '');

-- This table has a row for each time that a migration ran, since nothing stops a second insert.
CREATE TABLE runs (version INTEGER);
