"""pandas: makes and reflects tables through SQLAlchemy, over either psycopg."""

import unittest
from datetime import date, time
from decimal import Decimal

import pandas as pd
import sqlalchemy as sa
from pandas.testing import assert_frame_equal


def orders():
    moments = pd.to_datetime(["2026-01-31 12:00:00.123456", "2026-07-01 00:00:00.000000", None])
    return pd.DataFrame(
        {
            "id": [1, 2, 2**62],
            "Customer Name": ["Ada", "it's 100% a \\ naïve", None],
            "weight": [0.1 + 0.2, None, -1e300],
            "paid": [True, False, True],
            "placed": moments,
            "shipped": moments.tz_localize("Asia/Kolkata").tz_convert("UTC"),
        }
    )


class Psycopg(unittest.TestCase):
    url = "postgresql+psycopg://"

    def setUp(self):
        self.engine = sa.create_engine(self.url)
        self.addCleanup(self.engine.dispose)
        orders().to_sql("orders", self.engine, index=False, if_exists="replace")

    def test_a_frame_comes_back_by_table_and_by_query(self):
        assert_frame_equal(pd.read_sql("orders", self.engine), orders())
        assert_frame_equal(pd.read_sql("SELECT * FROM orders", self.engine), orders())

    def test_an_existing_table_is_refused_or_appended_to(self):
        with self.assertRaisesRegex(ValueError, "already exists"):
            orders().to_sql("orders", self.engine, index=False)
        for method in [None, "multi"]:
            orders().to_sql("orders", self.engine, index=False, if_exists="append", method=method)
        chunks = pd.read_sql("SELECT id FROM orders", self.engine, chunksize=4)
        self.assertEqual([len(chunk) for chunk in chunks], [4, 4, 1])

    def test_the_index_and_many_rows(self):
        frame = pd.DataFrame({"square": [n * n for n in range(2500)]}).rename_axis("n")
        frame.to_sql("squares", self.engine, if_exists="replace", schema="public")
        back = pd.read_sql_table("squares", self.engine, index_col="n", schema="public")
        assert_frame_equal(back, frame, check_index_type=False)
        indexes = sa.inspect(self.engine).get_indexes("squares")
        self.assertEqual([index["column_names"] for index in indexes], [["n"]])

    def test_dates_times_and_chosen_types(self):
        row = {"day": date(2026, 1, 31), "at": time(9, 30), "price": Decimal("19.999"), "tags": [1]}
        types = {"price": sa.Numeric(10, 2), "tags": sa.JSON}
        frame = pd.DataFrame([row])
        frame.to_sql("sales", self.engine, index=False, if_exists="replace", dtype=types)
        back = pd.read_sql("SELECT * FROM sales", self.engine, coerce_float=False)
        self.assertEqual(back.to_dict("records"), [row | {"price": Decimal("20.00")}])

    def test_a_report_with_parameters(self):
        report = """
            SELECT date_trunc('month', placed) AS month, count(*) AS orders FROM orders
            WHERE placed >= %(since)s AND id = ANY(%(ids)s) AND NOT paid GROUP BY 1"""
        given = {"since": date(2026, 2, 1), "ids": [1, 2]}
        found = pd.read_sql(report, self.engine, params=given).to_dict("records")
        self.assertEqual(found, [{"month": pd.Timestamp("2026-07-01"), "orders": 1}])


class Psycopg2(Psycopg):
    url = "postgresql+psycopg2://"
