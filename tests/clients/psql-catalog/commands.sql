\dt
CREATE TABLE Author(
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL COLLATE NOCASE UNIQUE CHECK (name <> ''),
    joined TIMESTAMP DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE book(
    author INT REFERENCES author(id) ON DELETE CASCADE,
    title VARCHAR(80),
    price DECIMAL(8, 2) DEFAULT 0,
    gross REAL AS (length(title) * 1.2) STORED,
    PRIMARY KEY (author, title),
    CONSTRAINT "fair, price" CHECK (price BETWEEN 0 AND max(99, 100))
) WITHOUT ROWID;
CREATE UNIQUE INDEX by_title ON book(lower(title), price DESC) WHERE price > 0;
CREATE VIEW cheap AS SELECT title, price, price < 1 AS is_free FROM book WHERE price < 5;
CREATE TRIGGER keep BEFORE DELETE ON book BEGIN SELECT raise(ABORT, 'kept')\; END;
CREATE TABLE "it's a $\ name"(a);
CREATE VIRTUAL TABLE words USING fts5(body, content='', columnsize=0);
CREATE TEMP TABLE scratch(a BLOB PRIMARY KEY);
\d
\dt+ [ab]*
\dt public.b??k
\dt absent
\di
\dv
\dn
\d author
\d book
\d+ book
\d by_title
\d+ cheap
\d "it's a $\ name"
\d words
\d scratch
\d absent
\sv cheap
\dp book
\ds
\df
\dT
