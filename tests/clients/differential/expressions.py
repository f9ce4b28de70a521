"""Random expressions of a given type.

A form is SQL in which `<type>` stands for an operand. `<type?>` may also be a literal or a parameter with no type of
its own, which takes one from the other operands.
"""

import re

from values import COLUMNS, NATIVE, OIDS, VALUES, quote

MOMENTS = ["date", "timestamp", "timestamptz"]
ORDERED = ["bool", "numeric", "numeric", "uuid", "bytea", *MOMENTS, "interval", "jsonb"]
FOREIGN = [*ORDERED, "json"]
COMPARISONS = ["=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"]
FIELDS = ["year", "month", "day", "dow", "doy", "week", "quarter", "epoch"]
UNITS = ["year", "quarter", "month", "week", "day", "hour", "minute", "second"]

FORMS = {
    "bool": [
        *(f"<{kind}> {sign} <{kind}?>" for kind in ORDERED for sign in COMPARISONS),
        *(f"<{kind}?> {sign} <{kind}>" for kind in ORDERED for sign in ["=", "<"]),
        *(f"<{kind}> {no}IN (<{kind}?>, <{kind}?>)" for kind in ORDERED for no in ["", "NOT "]),
        *(f"<{kind}> IN (SELECT <{kind}> FROM t)" for kind in ORDERED),
        *(f"<{kind}> = ANY (ARRAY[<{kind}>, <{kind}>])" for kind in ORDERED),
        *(f"<{kind}> > ALL (SELECT <{kind}> FROM t WHERE id < 2)" for kind in ORDERED),
        *(f"<{kind}> = (SELECT <{kind}> FROM t WHERE id = 1)" for kind in ORDERED),
        *(f"<{kind}> BETWEEN <{kind}?> AND <{kind}?>" for kind in ORDERED),
        *(f"(<{kind}>, id) >= (<{kind}?>, 3)" for kind in ORDERED),
        *(f"<{kind}> IS NULL" for kind in FOREIGN),
        *(f"<numeric> {sign} <{kind}>" for kind in ["int4", "float8"] for sign in ["=", "<", ">="]),
        *(
            f"<{one}> {sign} <{other}>"
            for one in MOMENTS
            for other in MOMENTS
            if one != other
            for sign in "=<"
        ),
        *(f"<bool> IS {what}" for what in ["TRUE", "FALSE", "NOT TRUE", "NOT FALSE"]),
        *["<bool> AND <bool?>", "<bool> OR <bool?>", "NOT <bool>"] * 3,
        "EXISTS (SELECT 1 FROM t WHERE <bool>)",
        "<int4>::bool",
        "<text>::bool",
        "<jsonb> @> <jsonb?>",
        "<jsonb> <@ <jsonb?>",
        "<jsonb> ? 'a'",
    ],
    "numeric": [
        *(f"<numeric> {sign} <numeric?>" for sign in "+-*/%+-*/"),
        *(f"<numeric?> {sign} <numeric>" for sign in "-*/"),
        *(f"<numeric> {sign} <int4>" for sign in "+*/%"),
        *(f"<int4> {sign} <numeric>" for sign in "-/"),
        *(
            f"{name}(<numeric>)"
            for name in ["round", "trunc", "ceil", "floor", "abs", "sign", "-", "trim_scale"]
        ),
        *(
            f"{name}(<numeric>, {places})"
            for name in ["round", "trunc"]
            for places in [1, 2, 4, -1]
        ),
        *(
            f"<{kind}>::numeric{size}"
            for kind in ["numeric", "int4", "float8"]
            for size in ["", "(8,2)", "(5)"]
        ),
        *(f"(SELECT {name}(p) FROM t)" for name in ["sum", "avg", "min"]),
        "extract({field} FROM <timestamptz>)",
        "extract({field} FROM <timestamp>)",
        "extract({field} FROM <date>)",
        "extract(epoch FROM <interval>)",
        "<numeric> * (1 + 0.075)",
        "<numeric> * (1 - <int4> / 100.0)",
        "<numeric> + CASE WHEN <bool> THEN 0.5 ELSE 1 END",
        "round(<numeric>, <int4> % 5)",
        "CAST(<numeric> AS numeric(9, 3))",
        "mod(<numeric>, <numeric?>)",
        "div(<numeric>, <numeric?>)",
        "coalesce(<numeric>, <int4>)",
        "<text>::numeric",
    ],
    "uuid": [],
    "bytea": [
        "<bytea> || <bytea?>",
        "substr(<bytea>, 2, 3)",
        "<text>::bytea",
        *(f"decode(encode(<bytea>, '{name}'), '{name}')" for name in ["hex", "base64", "escape"]),
    ],
    "date": [
        "<date> + <int4>",
        "<date> - <int4>",
        "<timestamp>::date",
        "<timestamptz>::date",
        "<text>::date",
    ],
    "timestamp": [
        "<timestamp> + <interval>",
        "<timestamp> - <interval>",
        "<date> + <interval>",
        "<date>::timestamp",
        "<timestamptz>::timestamp",
        "<timestamptz> AT TIME ZONE 'Europe/Berlin'",
        "date_trunc('{unit}', <timestamp>)",
    ],
    "timestamptz": [
        "<timestamptz> + <interval>",
        "<timestamptz> - <interval>",
        "<date>::timestamptz",
        "<timestamp>::timestamptz",
        "<timestamp> AT TIME ZONE 'America/New_York'",
        "date_trunc('{unit}', <timestamptz>)",
        "coalesce(<date>, <timestamptz>)",
    ],
    "interval": [
        "<timestamp> - <timestamp?>",
        "<timestamptz> - <timestamptz?>",
        "<interval> + <interval>",
        "<interval> * <int4>",
        "-(<interval>)",
    ],
    "json": [
        "<json> -> 'a'",
        "<json> -> 0",
        "<jsonb>::json",
        "to_json(<{kind}>)",
        "json_build_object('a', <{kind}>, 'b', <{kind}>)",
    ],
    "jsonb": [
        "<jsonb> -> 'a'",
        "<jsonb> -> 0",
        "<jsonb> #> '{a,0}'",
        "<jsonb> || <jsonb?>",
        "<jsonb> - 'n'",
        "<json>::jsonb",
        "to_jsonb(<{kind}>)",
        "jsonb_build_array(<{kind}>, <{kind}>)",
    ],
    "int4": [
        "<numeric>::int",
        "<bool>::int",
        "<float8>::int",
        "<text>::int",
        "<date> - <date?>",
        "length(<bytea>)",
    ],
    "float8": [
        *(f"<numeric> {sign} <float8>" for sign in "+*/"),
        "<numeric>::float8",
        "<float8> - <numeric>",
    ],
    "text": [
        *(f"<{kind}>::text" for kind in [*FOREIGN, "float8"]),
        *(f"'>' || <{kind}>" for kind in FOREIGN if kind not in ("bytea", "jsonb")),
        *(f"encode(<bytea>, '{name}')" for name in ["hex", "base64", "escape"]),
        *(f"<{kind}> ->> 'a'" for kind in ["json", "jsonb"]),
        "<{kind}>::varchar(5)",
        "concat(<{kind}>, ' ', <{kind}>)",
        "'>' || (<numeric> < <numeric>)",
        "jsonb_typeof(<jsonb>)",
    ],
}
for _kind in set(FOREIGN):
    FORMS[_kind] += [
        f"coalesce(<{_kind}>, <{_kind}?>)",
        f"CASE WHEN <bool> THEN <{_kind}?> ELSE <{_kind}> END",
        f"<{_kind}>::text::{_kind}",
    ]
for _kind in set(ORDERED):
    FORMS[_kind] += [f"{name}(<{_kind}>, <{_kind}?>)" for name in ["greatest", "least", "nullif"]]
FORMS["text"] += [f"CASE <{kind}> WHEN <{kind}?> THEN 'same' ELSE 'other' END" for kind in ORDERED]


class Writer:
    """Writes the expressions of one statement, and collects its parameters as (kind, text, OID or 0, is binary)."""

    def __init__(self, random):
        self.random = random
        self.parameters = []

    def expression(self, kind, depth, has_table=True):
        if depth == 0:
            return self.leaf(kind, has_table)
        forms = [form for form in FORMS[kind] if has_table or ", id)" not in form]
        return f"({self.fill(self.random.choice(forms), depth, has_table)})"

    def fill(self, form, depth, has_table=True):
        words = {"kind": FOREIGN, "field": FIELDS, "unit": UNITS}
        form = re.sub(
            r"\{(kind|field|unit)\}", lambda match: self.random.choice(words[match[1]]), form
        )

        def operand(match):
            if match[2] and self.random.random() < 0.5:
                return self.untyped(match[1])
            return self.expression(match[1], self.random.randrange(depth), has_table)

        return re.sub(r"<(\w+)(\?)?>", operand, form)

    def leaf(self, kind, has_table):
        choice = self.random.random()
        if choice < 0.65 and has_table and kind in COLUMNS:
            return self.random.choice(list(COLUMNS[kind]))
        value = VALUES[kind](self.random)
        way = self.random.choice(["literal"] * 4 + ["cast", "text", "binary"] * 2 + ["null"])
        if way == "null":
            return f"NULL::{kind}"
        if way == "literal":
            return f"({value})" if kind == "int4" else f"{quote(value)}::{kind}"
        if way == "cast":
            return f"{self.parameter(kind, value)}::{kind}"
        parameter = self.parameter(kind, value, OIDS[kind], way == "binary")
        # A bare `numeric` is SQLite's, as a bare literal is, until it meets a decimal.
        return f"{parameter}::numeric" if kind == "numeric" else parameter

    def untyped(self, kind):
        value = VALUES[kind](self.random)
        way = self.random.choice(["literal", "parameter", "bare"])
        if way == "parameter":
            return self.parameter(kind, value)
        if way == "bare" and kind == "numeric":
            if self.random.random() < 0.3:
                return self.parameter(kind, value, OIDS[kind], self.random.random() < 0.5)
            return f"({value})"
        if way == "bare" and kind == "bool":
            return self.random.choice(["TRUE", "FALSE"])
        return f"{quote(value)}::{kind}" if kind in NATIVE else quote(value)

    def parameter(self, kind, value, oid=0, is_binary=False):
        self.parameters.append((kind, value, oid, is_binary))
        return f"${len(self.parameters)}"
