"""Random regular expressions over a few characters, and texts for them to match."""

LETTERS = "aab  1Aé中\n!"
_CHARACTERS = [
    *"aaab1 Aé中!.",
    *[r"\s", r"\S", r"\d", r"\w", r"\W", r"\n", r"\p{L}", r"\P{L}", r"\pN", r"\x61", r"\u4e2d"],
    *["[ab]", "[^a]", "[a-z1]", r"[^\s\d]", r"[\s\S]", "[]a]", "[a-]", "[[:upper:]!]"],
    *[r"[\w&&[^a]]", r"[^[ab]\s]", r"[\p{L}--[b]]", "[a1~~[ab]]", "[a||!]"],
]
_ANCHORS = ["^", "$", r"\A", r"\Z", r"\b", r"\B", r"\m", r"\M", "(?m:^)", "(?m:$)"]
_OPENINGS = ["(", "(?:", "(?:", "(?>", "(?i:", "(?s:"]
_TIMES = ["?", "*", "+", "+", "{2}", "{1,3}", "{,2}", "{2,}"]
_DEBRIS = [*r"()[]{}|\^$*+?-&~:,<>=!#P0123aipxu", "(?", "[^", "&&", "--", "||", "[:", ":]", "(?i)"]


def pattern(rng, depth=2):
    """Return a pattern within the compiled subset, though it may have too many states."""
    return _choice(rng, depth)[0]


def damaged_pattern(rng):
    """Return what may be no pattern at all."""
    characters = list(pattern(rng, rng.randint(0, 1)) if rng.random() < 0.7 else "")
    for _ in range(rng.randint(1, 6)):
        at = rng.randint(0, len(characters))
        characters[at : at + rng.randint(0, 1)] = rng.choices(_DEBRIS, k=rng.randint(0, 2))
    return "".join(characters)


def text(rng, longest=24, letters=LETTERS):
    return "".join(rng.choices(rng.sample(letters, rng.randint(1, 6)), k=rng.randint(0, longest)))


def _choice(rng, depth):
    """Return the text, and whether it may match nothing. So does `_item`."""
    branches = [
        [_item(rng, depth) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))
    ]
    joined = "|".join("".join(item for item, _ in branch) for branch in branches)
    return joined, any(all(empty for _, empty in branch) for branch in branches)


def _item(rng, depth):
    kind = rng.random()
    if kind < 0.06:
        return rng.choice(_ANCHORS), True
    if kind < 0.1:
        return f"(?<{rng.choice('=!')}{rng.choice(_CHARACTERS)})", True
    if kind < 0.2 and depth:
        return f"(?{rng.choice('=!')}{pattern(rng, depth - 1)})", True
    item, empty = rng.choice(_CHARACTERS), False
    if kind < 0.4 and depth:
        body, empty = _choice(rng, depth - 1)
        item = f"{rng.choice(_OPENINGS)}{body})"
    if empty or rng.random() < 0.5:
        return item, empty
    times = rng.choice(_TIMES)
    return item + times + rng.choice(["", "", "?", "+"]), times in ("?", "*", "{,2}")
