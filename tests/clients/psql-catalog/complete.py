"""Presses Tab in psql, on a terminal, after the tables of commands.sql have been made."""

import os
import pty
import select
import sys

CASES = [
    ("SELECT * FROM boo", "book "),
    ("SELECT * FROM public.che", "cheap "),
    ("SELECT * FROM pg_catalog.pg_attrd", "pg_attrdef "),
    ("SELECT * FROM information_sc", "information_schema."),
    ("UPDATE book SET pri", "price "),
    ("INSERT INTO book (tit", "title"),
    ("DROP INDEX by_t", "by_title "),
    ("DROP VIEW ch", "cheap "),
    ("DROP TRIGGER ke", "keep "),
    ("ALTER TABLE book DROP CONSTRAINT book_a", "book_author_fkey "),
    ("ALTER TABLE book ALTER COLUMN price TYPE timestampt", "timestamptz "),
    ("DROP USER tes", "tester "),
    ("SET statement_t", "statement_timeout "),
    ("\\c ap", "app "),
    ("\\dt boo", "book "),
    ("\\df pg_size_p", "pg_size_pretty "),
]

pid, terminal = pty.fork()
if pid == 0:
    os.environ |= {"TERM": "dumb", "COLUMNS": "200", "PSQL_HISTORY": os.devnull}
    os.execvp(sys.argv[1], [sys.argv[1], "--no-psqlrc", "--set=PROMPT1=ready>"])


def wait_for(expected):
    shown = b""
    while expected.encode() not in shown:
        if not select.select([terminal], [], [], 10)[0]:
            sys.exit(f"psql showed {shown!r}, without {expected!r}")
        shown += os.read(terminal, 4096)


wait_for("ready>")
for typed, completed in CASES:
    os.write(terminal, f"{typed}\t".encode())
    wait_for(completed)
    # Ctrl-U clears the line.
    os.write(terminal, b"\x15\n")
    wait_for("ready>")
os.write(terminal, b"\\q\n")
os.waitpid(pid, 0)
