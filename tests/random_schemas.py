"""A Hypothesis strategy for JSON schemas whose values are mostly short."""

from hypothesis import strategies as st

KEYS = st.sampled_from(["a", "b", "é", 'q"', "a/b", "$ref", "type", "<|im_end|>"])
VALUES = st.sampled_from([None, True, 0, -1.5, "", "x\n", "<|im_end|>", [1, {"a": None}]])
LEAVES = st.one_of(
    st.builds(
        lambda kind: {"type": kind}, st.sampled_from(["null", "boolean", "number", ["null", "integer"]])
    ),
    st.builds(lambda values: {"enum": values}, st.lists(VALUES, min_size=1, max_size=3, unique_by=repr)),
    st.builds(lambda value: {"const": value, "title": "T", "default": None}, VALUES),
    st.builds(lambda n: {"type": "integer", "minimum": n, "exclusiveMaximum": n + 30}, st.integers(-40, 9)),
    st.builds(lambda n: {"type": "integer", "multipleOf": n, "minimum": -(2**63)}, st.integers(1, 7)),
    st.builds(lambda n: {"type": "string", "minLength": n, "maxLength": n + 2}, st.integers(0, 3)),
    st.builds(lambda text: {"type": "string", "pattern": text}, st.sampled_from([r"^\d{2}$", "^(a|b/)$"])),
    st.builds(lambda name: {"type": "string", "format": name}, st.sampled_from(["ipv4", "uuid"])),
    st.just({"$ref": "#/$defs/tree"}),
)
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}


def compounds(inner):
    properties = st.dictionaries(KEYS, inner, min_size=1, max_size=3)
    return st.one_of(
        st.builds(
            lambda p, n: {"type": "object", "properties": p, "required": list(p)[:n]},
            properties,
            st.integers(0, 3),
        ),
        st.builds(
            lambda item, n: {"type": "array", "items": item, "minItems": n, "maxItems": 2},
            inner,
            st.integers(0, 2),
        ),
        st.builds(
            lambda items: {"type": "array", "prefixItems": items, "items": False},
            st.lists(inner, min_size=1, max_size=2),
        ),
        st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=1, max_size=3)),
    )


SCHEMAS = st.recursive(LEAVES, compounds, max_leaves=5).map(lambda schema: schema | {"$defs": {"tree": TREE}})
