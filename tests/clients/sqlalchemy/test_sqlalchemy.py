"""SQLAlchemy's PostgreSQL dialect: reflects what it has created, and then uses the reflected tables."""

import unittest
from decimal import Decimal

import sqlalchemy as sa

ENGINE = sa.create_engine("postgresql+psycopg://")

DECLARED = sa.MetaData()
sa.Table(
    "author",
    DECLARED,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("Name", sa.String(40), nullable=False, unique=True),
    sa.Column("joined", sa.DateTime(timezone=True)),
    sa.Column("active", sa.Boolean),
)
sa.Table(
    "book",
    DECLARED,
    sa.Column("title", sa.Text),
    sa.Column(
        "author",
        sa.ForeignKey("author.id", ondelete="CASCADE", deferrable=True, initially="DEFERRED"),
    ),
    sa.Column("price", sa.Numeric(8, 2), sa.CheckConstraint("price >= 0", name="fair")),
    sa.Column("pages", sa.SmallInteger, server_default=sa.text("1")),
    sa.Column("leaves", sa.BigInteger, sa.Computed("pages / 2", persisted=True)),
    sa.PrimaryKeyConstraint("author", "title"),
    sa.Index(
        "by_title", sa.text("lower(title)"), sa.desc("pages"), postgresql_where=sa.text("pages > 1")
    ),
)


class Reflection(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.addClassCleanup(ENGINE.dispose)
        DECLARED.create_all(ENGINE)
        with ENGINE.begin() as db:
            db.exec_driver_sql(
                "CREATE VIEW shelf AS SELECT author, count(*) AS books FROM book GROUP BY author"
            )
        cls.inspector = sa.inspect(ENGINE)

    def columns(self, table):
        return {column["name"]: column for column in self.inspector.get_columns(table)}

    def test_names(self):
        self.assertEqual(self.inspector.default_schema_name, "public")
        self.assertEqual(self.inspector.get_schema_names(), ["information_schema", "public"])
        self.assertEqual(sorted(self.inspector.get_table_names()), ["author", "book"])
        self.assertEqual(self.inspector.get_view_names(), ["shelf"])
        self.assertTrue(self.inspector.has_table("book", schema="public"))
        self.assertFalse(self.inspector.has_table("absent"))

    def test_columns(self):
        author, book = self.columns("author"), self.columns("book")
        self.assertEqual(
            [str(one["type"]) for one in author.values()],
            ["BIGINT", "VARCHAR(40)", "TIMESTAMP", "BOOLEAN"],
        )
        self.assertEqual([one["nullable"] for one in author.values()], [False, False, True, True])
        self.assertTrue(author["joined"]["type"].timezone)
        self.assertTrue(author["id"]["autoincrement"])
        self.assertFalse(book["author"]["autoincrement"])
        self.assertEqual(str(book["price"]["type"]), "NUMERIC(8, 2)")
        self.assertEqual(book["pages"]["default"], "1")
        self.assertEqual(book["leaves"]["computed"], {"sqltext": "pages / 2", "persisted": True})
        self.assertEqual(str(self.columns("shelf")["books"]["type"]), "BIGINT")

    def test_constraints(self):
        self.assertEqual(
            self.inspector.get_pk_constraint("book")["constrained_columns"], ["author", "title"]
        )
        [unique] = self.inspector.get_unique_constraints("author")
        self.assertEqual((unique["name"], unique["column_names"]), ("author_Name_key", ["Name"]))
        [check] = self.inspector.get_check_constraints("book")
        self.assertEqual((check["name"], check["sqltext"]), ("fair", "price >= 0"))
        [key] = self.inspector.get_foreign_keys("book")
        self.assertEqual((key["referred_table"], key["referred_columns"]), ("author", ["id"]))
        self.assertEqual(
            key["options"], {"ondelete": "CASCADE", "deferrable": True, "initially": "DEFERRED"}
        )

    def test_an_index(self):
        [index] = self.inspector.get_indexes("book")
        self.assertEqual(
            (index["name"], index["expressions"]), ("by_title", ["lower(title)", "pages"])
        )
        self.assertEqual(index["column_sorting"], {"pages": ("desc",)})
        self.assertEqual(index["dialect_options"]["postgresql_where"], "(pages > 1)")

    def test_reflected_tables_take_rows(self):
        found = sa.MetaData()
        found.reflect(ENGINE, views=True)
        author, book, shelf = (found.tables[name] for name in ["author", "book", "shelf"])
        with ENGINE.connect() as db:
            [key] = db.execute(author.insert().values(Name="Ann")).inserted_primary_key
            db.execute(book.insert().values(author=key, title="One", price=Decimal("9.50")))
            self.assertEqual(
                db.execute(sa.select(author.c.Name, book.c.price).join(book)).all(), [("Ann", 9.5)]
            )
            self.assertEqual(db.execute(shelf.select()).all(), [(key, 1)])

    def test_reflected_tables_can_be_made_again(self):
        found = sa.MetaData()
        found.reflect(ENGINE)
        with ENGINE.connect() as db:
            db.exec_driver_sql("DROP VIEW shelf")
            found.drop_all(db)
            self.assertEqual(sa.inspect(db).get_table_names(), [])
            found.create_all(db)
            self.assertEqual(
                sa.inspect(db).get_foreign_keys("book"), self.inspector.get_foreign_keys("book")
            )
