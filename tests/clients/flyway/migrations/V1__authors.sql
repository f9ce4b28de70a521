CREATE TABLE authors (
    id SERIAL PRIMARY KEY,
    name VARCHAR(100) NOT NULL UNIQUE,
    joined TIMESTAMPTZ NOT NULL DEFAULT now()
);
INSERT INTO authors (name) VALUES ('Ada'), ('it''s; me');
