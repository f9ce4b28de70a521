"""pgcli: reads the whole schema for its completion as it starts, and has backslash commands of its own."""

import os
import subprocess
import unittest

from pgcli.completion_refresher import CompletionRefresher
from pgcli.pgcompleter import PGCompleter
from pgcli.pgexecute import PGExecute
from pgspecial.main import PGSpecial
from prompt_toolkit.document import Document

SCHEMA = """
CREATE TABLE author (id SERIAL PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE book (writer INTEGER REFERENCES author (id), title TEXT, price NUMERIC(8, 2) CHECK (price > 0));
CREATE INDEX by_title ON book (title);
CREATE VIEW cheap AS SELECT title FROM book WHERE price < 5
"""


class Pgcli(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.executor = PGExecute()
        cls.addClassCleanup(cls.executor.conn.close)
        cls.executor.conn.execute(SCHEMA)

    def command(self, text):
        [(_, rows, _, status, _, succeeded, _)] = self.executor.run(text, PGSpecial())
        self.assertTrue(succeeded, status)
        return [tuple(row) for row in rows or []], status

    def test_completion(self):
        completer = PGCompleter(smart_completion=True)
        # pgcli runs these on a thread, which would hide their errors.
        for refresh in CompletionRefresher.refreshers.values():
            refresh(completer, self.executor)

        def offered(text):
            return [one.text for one in completer.get_completions(Document(text), None)]

        self.assertLessEqual({"author", "book", "cheap"}, set(offered("SELECT * FROM ")))
        self.assertEqual(
            set(offered("SELECT * FROM book b WHERE b.")), {"writer", "title", "price"}
        )
        self.assertIn("author ON author.id = book.writer", offered("SELECT * FROM book JOIN "))
        self.assertEqual(offered("DROP DATABASE "), ["app"])

    def test_describing_a_table(self):
        columns, footer = self.command(r"\d+ book")
        self.assertEqual(
            [column[:2] for column in columns],
            [("writer", "bigint"), ("title", "text"), ("price", "numeric(8,2)")],
        )
        for part in [
            '"by_title" btree (title)',
            "CHECK (price > 0)",
            "FOREIGN KEY (writer) REFERENCES author(id)",
        ]:
            self.assertIn(part, footer)
        self.assertIn("book_writer_fkey", self.command(r"\d author")[1])
        self.assertIn("SELECT title FROM book", self.command(r"\d+ cheap")[1])

    def test_listings(self):
        for command, column, expected in [
            (r"\d", 1, ["author", "book", "cheap"]),
            (r"\dt+", 1, ["author", "book"]),
            (r"\dv", 1, ["cheap"]),
            (r"\di+", 1, ["author_name_key", "author_pkey", "by_title"]),
            (r"\dp", 1, ["author", "book", "cheap"]),
            (r"\dn+", 0, ["public"]),
            (r"\l+", 0, ["app"]),
            (r"\du+", 0, ["pg_database_owner", "tester"]),
            *(
                (rf"\{name}", 0, [])
                for name in ["df+", "dT+", "ds", "dm", "dx", "dD+", "dE", "ddp"]
            ),
        ]:
            with self.subTest(command):
                self.assertEqual([row[column] for row in self.command(command)[0]], expected)

    def test_the_program(self):
        home = {"HOME": os.environ["SCRATCH"], "XDG_CONFIG_HOME": os.environ["SCRATCH"]}
        listed = subprocess.run(
            ["pgcli", "--list"], env=os.environ | home, capture_output=True, text=True, check=True
        )
        self.assertRegex(listed.stdout, r"app +\| pg_database_owner +\| UTF8")
