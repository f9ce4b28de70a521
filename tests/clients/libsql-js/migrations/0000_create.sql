CREATE TABLE authors (id integer PRIMARY KEY AUTOINCREMENT NOT NULL, name text);
--> statement-breakpoint
CREATE TABLE posts (
    id integer PRIMARY KEY NOT NULL,
    author_id integer NOT NULL REFERENCES authors (id) ON DELETE CASCADE,
    title text NOT NULL,
    is_draft integer DEFAULT true NOT NULL,
    written_at integer,
    tags text,
    cover blob
);
--> statement-breakpoint
INSERT INTO authors (name) VALUES ('first');
--> statement-breakpoint
INSERT INTO posts (author_id, title) VALUES (1, 'kept');
