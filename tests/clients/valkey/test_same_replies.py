"""Two clients send the same random commands to Dolerite and to Valkey, and every reply must be the same.

DOLERITE_SEED repeats a run, and ROUNDS makes a longer one with a fresh seed.
"""

import os
import random
import socket
import unittest

GIVEN = os.environ.get("DOLERITE_SEED") or ("fresh" if "ROUNDS" in os.environ else "1")
SEED = random.randrange(2**32) if GIVEN == "fresh" else int(GIVEN)
ROUNDS = int(os.environ.get("ROUNDS") or 4000)

KEYS = [
    b"a",
    b"b",
    b"c",
    b"user:1",
    b"user:2",
    b"A",
    b"",
    b"a\0b",
    b"\xff\xfe",
    "é".encode(),
    b"[x]*",
    b"7",
]
FIELDS = [b"f", b"g", b"h", b"", b"\0", b"\xc3", b"1"]
INTEGERS = [0, 1, -1, 7, 100, 2**63 - 1, -(2**63), 2**63, "01", "+1", "-0", " 1", "1.5", "x", ""]
VALUES = [*INTEGERS, b"text", b"two\r\nlines", b"\0\xff", b"v" * 5000, b"w" * 20_000]
PATTERNS = [
    b"*",
    b"a*",
    b"?",
    b"user:[0-9]",
    b"[^a]*",
    b"\\[x\\]\\*",
    b"*[b-a]",
    b"[",
    b"*:*",
    b"??",
    b"\\",
]
# Each is past or far off, so that no key expires between the two servers' answers. Spans and moments are far
# apart, so that which of two is later does not depend on the time either.
SECONDS = [100_000, 200_000, 300_000, 0, -5, 2**63 - 1, "x"]
MILLISECONDS = [150_000_000, 250_000_000, 0, -5, 2**63 - 1]
MOMENTS = [40_000_000_000, 50_000_000_000, 1, 0, -1]
MOMENTS_MS = [40_000_000_000_000, 45_000_000_000_499, 45_000_000_000_500, 1, 0]
CLOCKS = [("EX", SECONDS), ("px", MILLISECONDS), ("EXAT", MOMENTS), ("PXAT", MOMENTS_MS)]
EXPIRES = dict(zip(("EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT"), (times for _, times in CLOCKS)))
TIME_UNITS = {"TTL": 1, "PTTL": 1000, "EXPIRETIME": 1, "PEXPIRETIME": 1000}
SLACK_SECONDS = 60


class Connection:
    def __init__(self, family, address):
        self.socket = socket.socket(family)
        self.socket.settimeout(60)
        self.socket.connect(address)
        self.replies = self.socket.makefile("rb")

    def close(self):
        self.replies.close()
        self.socket.close()

    def run(self, commands):
        request = bytearray()
        for command in commands:
            request += b"*%d\r\n" % len(command)
            for word in command:
                word = word if isinstance(word, bytes) else str(word).encode()
                request += b"$%d\r\n%s\r\n" % (len(word), word)
        self.socket.sendall(request)
        return [self.read() for _ in commands]

    def read(self):
        """A reply as its marker and its contents."""
        line = self.replies.readline()
        marker, rest = line[:1].decode(), line[1:-2]
        if marker in "*%" and rest != b"-1":
            return marker, [self.read() for _ in range(int(rest) * (2 if marker == "%" else 1))]
        if marker == "$" and rest != b"-1":
            return marker, self.replies.read(int(rest) + 2)[:-2]
        return marker, int(rest) if marker == ":" else rest


class Commands:
    def __init__(self, generator):
        self.random, self.pick = generator, generator.choice

    def some(self, *choices, least=1):
        return [self.pick(one) for _ in range(self.random.randint(least, 3)) for one in choices]

    def options(self, *words):
        options = [[word] for word in words] + [[name, self.pick(times)] for name, times in CLOCKS]
        return [word for _ in range(self.pick([0, 0, 1, 1, 2, 3])) for word in self.pick(options)]

    def on_string(self):
        pick, key = self.pick, self.pick(KEYS)
        return pick(
            [
                ["SET", key, pick(VALUES)],
                ["set", key, pick(VALUES), *self.options("NX", "xx", "GET", "KEEPTTL")],
                ["GET", key],
                [pick(["GET", "GETDEL", "STRLEN", "INCR", "DECR"]), key],
                ["GETEX", key, *self.options("PERSIST")],
                [pick(["GETSET", "SETNX", "APPEND"]), key, pick(VALUES)],
                [pick(["INCRBY", "DECRBY"]), key, pick(INTEGERS)],
                ["SETEX", key, pick(SECONDS), pick(VALUES)],
                ["PSETEX", key, pick(MILLISECONDS), pick(VALUES)],
                ["MGET", *self.some(KEYS)],
                [pick(["MSET", "MSETNX"]), *self.some(KEYS, VALUES)],
            ]
        )

    def on_hash(self):
        pick, key = self.pick, self.pick(KEYS)
        return pick(
            [
                [pick(["HSET", "HSET", "HMSET"]), key, *self.some(FIELDS, VALUES)],
                ["HSETNX", key, pick(FIELDS), pick(VALUES)],
                ["HINCRBY", key, pick(FIELDS), pick(INTEGERS)],
                [pick(["HGET", "HEXISTS", "HSTRLEN"]), key, pick(FIELDS)],
                [pick(["HMGET", "HDEL"]), key, *self.some(FIELDS)],
                [pick(["HGETALL", "HKEYS", "HVALS", "HLEN"]), key],
                [
                    "HSCAN",
                    key,
                    0,
                    "COUNT",
                    1000,
                    *pick([[], ["NOVALUES"], ["MATCH", pick(PATTERNS[:3])]]),
                ],
            ]
        )

    def on_keys(self):
        pick, key = self.pick, self.pick(KEYS)
        expire = pick(list(EXPIRES))
        time = pick(EXPIRES[expire])
        conditions = (
            ["NX", "XX"] if time in SECONDS[:3] + MILLISECONDS[:2] else ["NX", "XX", "GT", "lt"]
        )
        return pick(
            [
                [pick(["DEL", "UNLINK", "EXISTS", "TOUCH"]), *self.some(KEYS)],
                [pick(["TYPE", "PERSIST", *TIME_UNITS]), key],
                [expire, key, time, *pick([[], self.some(conditions)])],
                [pick(["RENAME", "RENAMENX"]), key, pick(KEYS)],
                ["KEYS", pick(PATTERNS)],
                [
                    "SCAN",
                    0,
                    "COUNT",
                    1000,
                    *pick([[], ["MATCH", pick(PATTERNS)], ["TYPE", "hash"]]),
                ],
            ]
        )

    def other(self):
        pick = self.pick
        return pick(
            [
                [pick(["PING", "UNWATCH", "DISCARD", "FLUSHDB"])],
                ["ECHO", pick(VALUES)],
                ["SELECT", pick([0, 0, 0, 0, 1, 15, 16, "x"])],
                ["CLIENT", *pick([["GETNAME"], ["SETNAME", pick(["web", "", "a b"])]])],
                ["NO-SUCH", *self.some(KEYS[:6], least=0)],
                [pick(["GET", "SET", "HSET", "MSET", "HDEL", "MULTI", "WATCH"]), *self.some(KEYS)][
                    :-1
                ],
                ["SCAN", *pick([["x"], [0, "COUNT", 0], [0, "MATCH"], [0, "TYPE", "x"]])],
                pick([["FLUSHALL"], ["FLUSHDB", "ASYNC"], ["FLUSHDB", "x"], ["EXEC"], ["EXEC"]]),
            ]
        )

    def one(self):
        kinds = [self.on_string, self.on_hash, self.on_keys, self.other]
        return self.random.choices(kinds, [10, 8, 7, 2])[0]()

    def pipeline(self):
        commands = [self.one() for _ in range(self.pick([1, 1, 1, 2, 5, 12]))]
        return self.random.choices(
            [commands, [["MULTI"], *commands, ["EXEC"]], [["WATCH", *self.some(KEYS)], *commands]],
            [7, 2, 1],
        )[0]


def comparable(command, reply, other):
    """Takes out of `reply` what may differ: the order of keys and fields, and the passing of time."""
    name, (marker, contents) = str(command[0]).upper(), reply
    if name in TIME_UNITS and marker == other[0] == ":":
        is_exact = name.endswith("TIME") and contents >= MOMENTS[0] * TIME_UNITS[name]
        is_close = (
            min(contents, other[1]) > 0
            and abs(contents - other[1]) < SLACK_SECONDS * TIME_UNITS[name]
        )
        return other if is_close and not is_exact else reply
    if marker not in "*%":
        return reply
    if name in ("SCAN", "HSCAN"):
        as_list = ["HGETALL" if name == "HSCAN" and "NOVALUES" not in command else "KEYS"]
        return marker, [contents[0], comparable(as_list, contents[1], other)]
    if name == "HGETALL":
        return marker, sorted(zip(contents[::2], contents[1::2]))
    return (marker, sorted(contents)) if name in ("KEYS", "HKEYS", "HVALS") else reply


class Pair:
    """One client's connections to both servers."""

    def __init__(self, test, protocol):
        self.test, self.protocol, self.queued = test, protocol, None
        self.ours = Connection(socket.AF_INET, ("127.0.0.1", int(os.environ["REDIS_PORT"])))
        self.theirs = Connection(socket.AF_UNIX, os.environ["VALKEY_SOCKET"])
        for connection in (self.ours, self.theirs):
            test.addCleanup(connection.close)
            connection.run([["HELLO", protocol], ["FLUSHALL"]])

    def check(self, commands, history):
        for command, ours, theirs in zip(
            commands, self.ours.run(commands), self.theirs.run(commands)
        ):
            history.append(f"RESP{self.protocol} {str(command)[:150]} -> {str(theirs)[:80]}")
            pairs = [(command, ours, theirs)]
            if command == ["EXEC"] and all(isinstance(reply[1], list) for reply in (ours, theirs)):
                pairs = zip(self.queued, ours[1], theirs[1], strict=True)
            for one, mine, expected in pairs:
                if comparable(one, mine, expected) != comparable(one, expected, expected):
                    story = "\n".join(history[-40:])
                    self.test.fail(
                        f"DOLERITE_SEED={SEED}\n{story}\nbut {str(one)[:150]} -> {str(mine)[:300]}"
                    )
            if theirs == ("+", b"QUEUED"):
                self.queued.append(command)
            elif command == ["MULTI"] and theirs[0] == "+":
                self.queued = []


class SameReplies(unittest.TestCase):
    def test_random_commands(self):
        commands, history = Commands(random.Random(SEED)), []
        clients = [Pair(self, 2), Pair(self, 3)]
        for _ in range(ROUNDS):
            commands.pick(clients).check(commands.pipeline(), history)

    def test_random_patterns(self):
        generator, client = random.Random(SEED), Pair(self, 2)

        def text(letters):
            return "".join(generator.choices(letters, k=generator.randint(1, 6)))

        client.check([["SET", text("aab^-]\\"), 1] for _ in range(300)], [])
        client.check([["KEYS", text("aab**?[[]]^-\\")] for _ in range(ROUNDS // 2)], [])
