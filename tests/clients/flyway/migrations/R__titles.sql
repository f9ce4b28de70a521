DROP VIEW IF EXISTS titles;
CREATE VIEW titles AS SELECT name, title, price FROM authors JOIN books ON author_id = authors.id;
