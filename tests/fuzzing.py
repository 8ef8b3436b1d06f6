"""Seeded damage to good input."""

import copy
import json
import random
import re

WORDS = (
    *(
        "",
        " ",
        "\0",
        "\n",
        "N/A",
        "-1",
        "0",
        "0x",
        "1e999",
        "nan",
        "9" * 30,
        "9" * 5000,
        "٣",
        "²",
        "\ud800",
        "é" * 300,
    ),
    *(
        "[",
        "{",
        "<",
        "&a",
        "*a",
        "!!bool x",
        "!!binary ?",
        "!!timestamp 1",
        "<<: 1",
        "? [1]",
        "&#0;",
        "../..",
        "all",
    ),
)
VALUES = (None, True, -1, 0, 2**70, 1.5, float("inf"), float("nan"), [], {}, [[]], [None], {"": {}}, *WORDS)


def damaged_texts(sample, count):
    """With a few tokens swapped, dropped or doubled, and now and then cut short."""
    chance, tokens = random.Random(0), re.findall(r"[\w.]+|\s+|.", sample)
    for _ in range(count):
        damaged = list(tokens)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(damaged))
            damaged[at] = chance.choice(
                (chance.choice(WORDS), chance.choice(WORDS), chance.choice(tokens), damaged[at] * 2)
            )
        yield "".join(damaged[: chance.randrange(len(damaged))] if chance.random() < 0.1 else damaged)


def damaged_documents(sample):
    """Each value, at any depth, in turn as each of VALUES, and left out."""

    def places(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from places(holder[key])

    root = [copy.deepcopy(sample)]
    for holder, key in list(places(root)):
        before = holder[key]
        for holder[key] in VALUES:
            yield json.loads(json.dumps(root[0]))
        if isinstance(holder, dict):
            del holder[key]
            yield json.loads(json.dumps(root[0]))
        holder[key] = before


def as_bytes(text):
    return text.encode(errors="surrogatepass")
