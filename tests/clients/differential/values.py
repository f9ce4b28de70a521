"""The types under test, and random values of each as a client would spell them."""

import json
import uuid

# The columns of both tables, by the kind of value that they hold.
COLUMNS = {
    "bool": {"ok": "boolean", "done": "boolean"},
    "numeric": {"p": "numeric(10,2)", "r": "numeric(12,6)", "w": "numeric(6)"},
    "uuid": {"u": "uuid", "v": "uuid"},
    "bytea": {"b": "bytea"},
    "date": {"d": "date"},
    "timestamp": {"ts": "timestamp"},
    "timestamptz": {"tz": "timestamptz"},
    "json": {"j": "json"},
    "jsonb": {"jb": "jsonb"},
    "int4": {"n": "int4"},
    "float8": {"f": "float8"},
    "text": {"s": "text"},
}
OIDS = {
    "bool": 16,
    "bytea": 17,
    "int4": 23,
    "text": 25,
    "json": 114,
    "float8": 701,
    "date": 1082,
    "timestamp": 1114,
    "timestamptz": 1184,
    "interval": 1186,
    "numeric": 1700,
    "uuid": 2950,
    "jsonb": 3802,
}
# SQLite has these, so they only appear as operands and results of the others.
NATIVE = {"int4", "float8", "text"}
ZONES = ["UTC", "UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata"]


def digits(random, most):
    return "".join(random.choices("00123455567899", k=random.randint(1, most)))


def numeric(random):
    if random.random() < 0.25:
        return random.choice(
            [
                "0",
                "1",
                "0.1",
                "0.20",
                "10.00",
                "19.999",
                "2.5",
                "-0.5",
                "1.005",
                "3",
                "0.005",
                "1e2",
            ]
        )
    whole = str(int(digits(random, random.choice([1, 2, 5]))))
    fraction = digits(random, random.choice([2, 2, 2, 4, 7, 18]))
    return f"{random.choice(['', '', '-'])}{whole}.{fraction}"


def float8(random):
    return random.choice(
        [
            "0.5",
            "1.5",
            "2.5",
            "-2.5",
            "0.1",
            "1e-5",
            "123456.789",
            "3",
            repr(random.uniform(-99, 99)),
        ]
    )


def int4(random):
    return str(
        random.choice([0, 1, 1, 2, 3, 4, 7, -1, -3, 10, 30, 365, random.randint(-9999, 9999)])
    )


def boolean(random):
    return random.choice(
        ["t", "f", "true", "false", "TRUE", "False", "yes", "no", "on", "off", "1", "0", " tr "]
    )


def uuid_text(random):
    # There are few, so that some are equal. The first is all digits, which SQLite would take for a number.
    few = [0x12345678123412341234123456789012, 0xA0EEBC999C0B4EF8BB6D6BB9BD380A11, 0xF << 124, 0xAB]
    value = uuid.UUID(int=random.choice([*few, random.getrandbits(128)]))
    return random.choice([str(value), str(value), str(value).upper(), value.hex, f"{{{value}}}"])


def bytea(random):
    few = ["", "abc", "12", "1.0", r"a\\b\001", r"\x", r"\x00ff", r"\x00FF", r"\x3132", "é"]
    return random.choice([*few, r"\x" + random.randbytes(random.choice([1, 3, 57, 70])).hex()])


def date(random):
    few = [
        "2024-02-29",
        "2026-01-31",
        "2026-03-29",
        "2026-10-25",
        "2026-03-08",
        "2026-11-01",
        "1999-12-31",
    ]
    return random.choice(
        [
            *few,
            f"{random.randint(1950, 2035)}-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
        ]
    )


def timestamp(random):
    few = ["00:00:00", "02:30:00", "01:30", "12:00:00.5", "23:59:59.999999"]
    other = f"{random.randrange(24):02}:{random.randrange(60):02}:{random.randrange(60):02}.{digits(random, 6)}"
    return date(random) + random.choice(
        [f"{random.choice(' T')}{random.choice([*few, other])}"] * 5 + [""]
    )


def timestamptz(random):
    text = timestamp(random)
    return (
        text + random.choice(["", "Z", "+00", "+02:00", "-0330", " +01:00", " UTC"])
        if ":" in text
        else text
    )


def interval(random):
    few = [
        "1 day",
        "1 month",
        "-90 minutes",
        "1 year 2 months",
        "36 hours",
        "1.5 days",
        "00:00:00.25",
        "P1DT2H",
    ]
    return random.choice(
        [*few, f"{random.randint(-40, 40)} {random.choice(['days', 'hours', 'weeks', 'mons'])}"]
    )


def json_text(random, depth=2):
    comma = random.choice([",", ", "])
    shape = random.random() if depth else 1
    items = [
        json_text(random, depth - 1) for _ in range(random.randint(0, 3) if shape < 0.75 else 0)
    ]
    if shape < 0.5:
        return (
            "{"
            + comma.join(f'"{random.choice(["a", "b", "n", "a b"])}":{item}' for item in items)
            + "}"
        )
    if shape < 0.75:
        return "[" + comma.join(items) + "]"
    few = [
        "null",
        "true",
        "false",
        "1",
        "2",
        "1.10",
        "1.0",
        "-0.5",
        "1e2",
        "12345678901234567890123",
    ]
    return random.choice([*few, json.dumps(random.choice(["a", "b", "", "12", "é", 'x"y\n']))])


def text(random):
    return random.choice(
        ["a", "b", "n", "", "it's", "é", "12", "1.50", "true", "2026-01-31", "a b"]
    )


VALUES = {
    "bool": boolean,
    "numeric": numeric,
    "uuid": uuid_text,
    "bytea": bytea,
    "date": date,
    "timestamp": timestamp,
    "timestamptz": timestamptz,
    "interval": interval,
    "json": json_text,
    "jsonb": json_text,
    "int4": int4,
    "float8": float8,
    "text": text,
}


def quote(value):
    return "'" + value.replace("'", "''") + "'"
