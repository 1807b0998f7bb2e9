"""The check of UTF-8, against Python's decoder."""

import itertools

from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import is_utf8

# The bytes at which the rules change.
EDGES = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ec ed ee ef f0 f1 f3 f4 f5 ff")


def decodes(data):
    return data.decode(errors="ignore").encode() == data


def test_sequences_are_judged_as_python_judges_them_wherever_they_lie(rng):
    rests = [b"", b"\x80", b"\xbf\x80", b"\x80\x80\x80", b"a\x80", b"\xc2\x80"]
    for first, second, rest in itertools.product(EDGES, EDGES, rests):
        for before in (0, 60, 61, 62, 63, 64):
            data = b"a" * before + bytes([first, second]) + rest + b"a" * rng.choice([0, 1, 70])
            assert is_utf8(Strings.of([data])) == decodes(data), data


def test_each_string_must_be_valid_by_itself(rng):
    verdicts = set()
    for _ in range(2000):
        data = "".join(rng.choices("aaaaé中😀", k=rng.randrange(150))).encode()
        edges = sorted(rng.randint(0, len(data)) for _ in range(rng.randint(1, 4)))
        strings = [data[start:end] for start, end in itertools.pairwise(edges)]
        among_others = Strings.of([b"\xff", *strings, b"\x80"]).between(1, len(strings) + 1)
        verdicts.add(verdict := is_utf8(among_others))
        assert verdict == all(map(decodes, strings)), strings
    assert verdicts == {False, True}
