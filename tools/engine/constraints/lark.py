"""Spells text and tokens in llguidance's Lark."""

import json


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def lark_terminal(piece: str | int) -> str:
    """Match a text, or the token that has an id."""
    return f"<[{piece}]>" if isinstance(piece, int) else lark_literal(piece)
