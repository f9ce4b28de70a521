-- The drop would delete every post if the migration's foreign_keys = OFF were lost.
CREATE TABLE new_authors (id integer PRIMARY KEY AUTOINCREMENT NOT NULL, name text NOT NULL UNIQUE);
--> statement-breakpoint
INSERT INTO new_authors SELECT id, name FROM authors;
--> statement-breakpoint
DROP TABLE authors;
--> statement-breakpoint
ALTER TABLE new_authors RENAME TO authors;
