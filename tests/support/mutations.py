"""Random damage to bytes, strings and JSON values."""

import json
import math

ODD_NUMBERS = [-1, 0, 1, 3, 7, 16, 96, 10**6, 2**31, 2**62, 2**70, 10**400, 1.5, 1e300, math.nan, math.inf]
ODD_WORDS = ["", " ", "x", "8", "re:(", "[", "*", ".", "..", "/", "\0", "\n", "\ud800", "²", "٣", "9" * 5000, "{9999}"]
ODD_WORDS += ["Linear", "float", "FP8", "F8_E4M3", "U8", "F32", "I64", ".experts", "a.experts.*.b", "vision", "lm_head"]
ODD_WORDS += ["mlx", "gguf", "gpt2", "mixtral", "gpt_oss", "embedding", "expert", "text", "messages", "[0-2]", "(?a)"]
ODD_VALUES = [None, True, False, [], [[]], [None], [0], [1, 1], ["x"], {}, {"bits": 0}, {"": {}}]
ODD_VALUES += [*ODD_NUMBERS, *ODD_WORDS]
_MARKS = [
    b'"',
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"\\",
    b"{",
    b"]",
    b"\xef\xbb\xbf",
    b"\\ud83d",
    b"9e99",
]


def damaged_bytes(data, chance):
    """Cut short, or with a span changed, dropped, doubled or added. Headers and footers are hit most."""
    reach = chance.choice([16, 200, len(data)])
    at = min(chance.randrange(reach + 1), len(data))
    at = chance.choice([at, len(data) - at])
    before, rest, span = data[:at], data[at:], chance.choice([1, 1, 2, 8, 60])
    return before + chance.choice(
        [b"", chance.randbytes(span) + rest[span:], rest[span:], rest[:span] + rest, chance.choice(_MARKS) + rest]
    )


def damaged_name(name, chance):
    """With a dotted part replaced or dropped, or something odd put inside."""
    if chance.random() < 0.3:
        at = chance.randint(0, len(name))
        return name[:at] + chance.choice([*ODD_WORDS, *"0123456789,.-e%()?+\\|"]) + name[at + chance.randint(0, 1) :]
    parts = name.split(".")
    at = chance.randrange(len(parts))
    parts[at : at + 1] = chance.choice([[], [chance.choice(ODD_WORDS)], [str(chance.choice(ODD_NUMBERS))]])
    return ".".join(parts)


def damaged_json(value, chance):
    """A copy with one to three values or keys changed."""
    value = json.loads(json.dumps(value))
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        if value:
            _damage_within(value, chance)
    return value


def _damage_within(parent, chance):
    """Walks down at random, so that a few settings are hit as often as a long list."""
    keys = list(parent) if isinstance(parent, dict) else range(len(parent))
    key, action = chance.choice(keys), chance.random()
    old = parent[key]
    if old and isinstance(old, dict | list) and chance.random() < 0.8:
        _damage_within(old, chance)
    elif action < 0.15:
        del parent[key]
    elif action < 0.3 and isinstance(parent, dict):
        parent[damaged_name(key, chance)] = parent.pop(key)
    elif action < 0.6 and isinstance(old, str):
        parent[key] = damaged_name(old, chance)
    elif action < 0.6 and isinstance(old, int | float):
        parent[key] = chance.choice(ODD_NUMBERS)
    else:
        other = parent[chance.choice(keys)] if action > 0.9 else chance.choice(ODD_VALUES)
        parent[key] = json.loads(json.dumps(other))
