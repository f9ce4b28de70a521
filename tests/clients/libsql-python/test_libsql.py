"""Python's libsql, alone and under SQLAlchemy's ORM."""

import datetime
import os
import unittest
from urllib.request import Request, urlopen

import libsql
from sqlalchemy import ForeignKey, create_engine, func, inspect, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

URL = os.environ["HTTP_URL"]


class Driver(unittest.TestCase):
    def setUp(self):
        self.connection = libsql.connect(URL)
        self.addCleanup(self.connection.close)

    def test_every_type_there_and_back(self):
        values = (None, 2**31 - 1, -(2**31), 0.1, "é\U0001f600", "", b"\0\xff", b"")
        cursor = self.connection.execute("SELECT ?, ?, ?, ?, ?, ?, ?, ?", values)
        self.assertEqual(cursor.fetchall(), [values])
        # The client itself turns a larger parameter into a float.
        largest = self.connection.execute("SELECT 9223372036854775807").fetchone()
        self.assertEqual(largest, (2**63 - 1,))

    def test_transactions_and_errors(self):
        self.connection.execute("CREATE TABLE t(id INTEGER PRIMARY KEY, x UNIQUE)")
        self.connection.execute("INSERT INTO t(x) VALUES ('lost')")
        self.assertTrue(self.connection.in_transaction)
        self.connection.rollback()
        cursor = self.connection.execute("INSERT INTO t VALUES (40, 'kept')")
        self.assertEqual(cursor.lastrowid, 40)
        with self.assertRaisesRegex(ValueError, "UNIQUE constraint failed"):
            self.connection.execute("INSERT INTO t(x) VALUES ('kept')")
        self.connection.commit()
        rows = libsql.connect(URL).execute("SELECT x FROM t").fetchall()
        self.assertEqual(rows, [("kept",)])

    def test_a_query_while_another_is_half_read(self):
        many = self.connection.execute(
            "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 20000) "
            "SELECT i, printf('%1000d', i) FROM n"
        )
        self.assertEqual(many.fetchone()[0], 1)
        self.assertEqual(self.connection.execute("SELECT 7").fetchone(), (7,))
        self.assertEqual(many.fetchall()[-1][0], 20000)

    def test_another_database(self):
        # The client parses SQL before sending it, and knows only SQLite's.
        body = b'{"requests": [{"type": "sequence", "sql": "CREATE DATABASE other"}]}'
        headers = {"Content-Type": "application/json"}
        urlopen(Request(f"{URL}/v2/pipeline", body, headers)).close()
        other = libsql.connect(f"{URL}/db/other/")
        rows = other.execute("SELECT count(*) FROM sqlite_schema").fetchall()
        self.assertEqual(rows, [(0,)])


class Base(DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "authors"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    posts: Mapped[list["Post"]] = relationship(cascade="all, delete-orphan")


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    author_id: Mapped[int] = mapped_column(ForeignKey("authors.id"))
    written_on: Mapped[datetime.date]
    is_draft: Mapped[bool]
    score: Mapped[float | None]


class Orm(unittest.TestCase):
    def setUp(self):
        self.engine = create_engine(URL.replace("http", "sqlite+libsql"))
        Base.metadata.create_all(self.engine)
        self.addCleanup(Base.metadata.drop_all, self.engine)

    def test_objects_are_saved_changed_and_deleted(self):
        day = datetime.date(2020, 2, 29)
        with Session(self.engine) as session, session.begin():
            posts = [Post(written_on=day, is_draft=True, score=s) for s in (0.5, None)]
            session.add(Author(name="é", posts=posts))
        with Session(self.engine) as session:
            author = session.scalars(select(Author).where(Author.name == "é")).one()
            found = [(p.written_on, p.is_draft, p.score) for p in author.posts]
            self.assertEqual(found, [(day, True, 0.5), (day, True, None)])
            author.name = "undone"
            session.flush()
            session.rollback()
            self.assertEqual(author.name, "é")
            session.delete(author)
            session.commit()
            self.assertEqual(session.scalar(select(func.count(Post.id))), 0)

    def test_the_schema_is_reflected(self):
        schema = inspect(self.engine)
        names = [column["name"] for column in schema.get_columns("authors")]
        self.assertEqual(names, ["id", "name"])
        self.assertEqual(schema.get_foreign_keys("posts")[0]["referred_table"], "authors")
