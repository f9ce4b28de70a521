"""Alembic alters a SQLite table by rebuilding it, and leaves foreign keys as it finds them."""

import os
import unittest

import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

URL = os.environ["HTTP_URL"].replace("http", "sqlite+libsql")


class BatchAlterTable(unittest.TestCase):
    def setUp(self):
        self.engine = sa.create_engine(URL)
        self.addCleanup(self.engine.dispose)

    def make_family(self, action):
        with self.engine.begin() as db:
            for sql in [
                "DROP TABLE IF EXISTS posts",
                "DROP TABLE IF EXISTS authors",
                "CREATE TABLE authors(id INTEGER PRIMARY KEY, name TEXT)",
                f"CREATE TABLE posts(author INTEGER REFERENCES authors(id) ON DELETE {action})",
                "INSERT INTO authors VALUES (1, 'a'), (2, 'b')",
                "INSERT INTO posts VALUES (1), (2)",
            ]:
                db.exec_driver_sql(sql)

    def require_names(self, db):
        operations = Operations(MigrationContext.configure(db))
        with operations.batch_alter_table("authors") as batch:
            batch.alter_column("name", nullable=False)

    def posts(self):
        with self.engine.connect() as db:
            return db.exec_driver_sql("SELECT author FROM posts").scalars().all()

    def test_a_rebuild_keeps_the_children(self):
        for action in ["CASCADE", "SET NULL", "SET DEFAULT", "RESTRICT"]:
            with self.subTest(action):
                self.make_family(action)
                with self.engine.begin() as db:
                    self.require_names(db)
                columns = sa.inspect(self.engine).get_columns("authors")
                self.assertFalse(columns[1]["nullable"])
                self.assertEqual(self.posts(), [1, 2])

    def test_the_key_still_acts_afterwards(self):
        self.make_family("CASCADE")
        with self.engine.begin() as db:
            self.require_names(db)
            db.exec_driver_sql("DELETE FROM authors WHERE id = 1")
        self.assertEqual(self.posts(), [2])
