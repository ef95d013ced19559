"""Random damage to a file. JSON is mostly changed a value at a time, so that it gets past the parser."""

import ast
import json
import re
from pathlib import Path

NUMBERS = [0, 1, 2, 3, 31, 32, 255, 2**15, 2**24 - 1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, -1]
ODD = [10**400, 0.5, 1e-30, 1e30, 1e-320, float("nan"), float("inf"), True, False, None]
ODD += ["", " ", "é", "\0", "\ud800", "\udbfe", "x" * 300, [], [[]], [None], {}, {"": {}}]


def words_of(*modules):
    """The short strings in some modules' source: the keys that a reader looks for, and their values."""
    trees = (ast.parse(Path(module.__file__).read_text("utf-8")) for module in modules)
    values = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return sorted(value for value in values if isinstance(value, str) and re.fullmatch(r"\S{1,40}", value))


def mutate(data, words, rng):
    try:
        root = [json.loads(data)]
    except (ValueError, RecursionError):
        return _mutate_bytes(data, rng)
    if rng.random() < 0.1:
        return _mutate_bytes(data, rng)
    for _ in range(rng.choice([1, 1, 2, 3])):
        _mutate_value(root, words, rng)
    return json.dumps(root[0]).encode()


def _mutate_value(root, words, rng):
    parent, key = _somewhere(root, rng)
    old, (other, other_key) = parent[key], _somewhere(root, rng)
    near = [old + 1, old - 1, old * 2, -old, str(old)] if type(old) in (int, float) else [[old]]
    new = rng.choice(rng.choice([NUMBERS, ODD, words, near, [other[other_key]]]))
    new = json.loads(json.dumps(new))  # a copy
    match rng.randrange(5):
        case 0 if parent is not root:
            del parent[key]
        case 1 | 2 if isinstance(parent, dict):
            parent[rng.choice(words if rng.random() < 0.9 else ["", "\ud800", "9"])] = new
        case _:
            parent[key] = new


def _somewhere(root, rng):
    """By a walk from the top, so that a vocabulary gets no more attention than a single setting."""
    parent, key = root, 0
    while isinstance(child := parent[key], dict | list) and child and (parent is root or rng.random() < 0.8):
        parent, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
    return parent, key


def _mutate_bytes(data, rng):
    at, size = rng.randrange(len(data) + 1), rng.choice([1, 4, 8])
    match rng.randrange(6):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + size :]
        case 2:
            return data[:at] + rng.randbytes(size) + data[at:]
        case 3:
            at -= at % size
    return data[:at] + (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little") + data[at + size :]
