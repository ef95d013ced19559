"""Rewrites a JSON schema into the part of the language that llguidance enforces.

Annotations are dropped. A constraint that cannot be enforced is refused, with its place, or is relaxed if the
schema is not strict. Any other change only narrows what is allowed, so the output still validates.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any] | bool

MAX_DEPTH = 100  # of nested objects and lists

# One spelling of the white space forces twice as many tokens as a free one, and it cannot run on for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT_INTEGERS = 2**53 - 1  # llguidance holds bounds as floats

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_SIZES = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_PLAIN = {"type", "enum", "const", "required"} | _SIZES
_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_UNSUPPORTED = {
    *("uniqueItems", "contains", "not", "if", "propertyNames", "unevaluatedProperties", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_VACUOUS: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# JSON Schema defines these too. Any other format, such as "int32" or "password", is an annotation.
_UNSUPPORTED_FORMATS = {
    *("idn-email", "idn-hostname", "uri-reference", "iri", "iri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}


class SchemaError(Exception):
    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"at {place:.200}: {cause}")


def enforceable(schema: Schema, strict: bool, fault_of: Callable[[dict[str, Any]], str]) -> dict[str, Any]:
    """Return the schema for llguidance. `fault_of` compiles a schema, and gives the error if there is one."""
    rewriter = _Rewriter(schema, strict, fault_of)
    rewritten = rewriter.whole()
    if fault := fault_of(rewritten):
        # Children come before their parents, so the first node with this fault is the smallest.
        stubs = {"$defs": dict.fromkeys(rewritten["$defs"], True)}
        places = (place for place, node in rewriter.nodes if fault_of(node | stubs) == fault)
        raise SchemaError(next(places, "#"), fault)
    return rewritten


class _Rewriter:
    def __init__(self, root: Schema, strict: bool, fault_of: Callable[[dict[str, Any]], str]) -> None:
        self._root = root
        self._strict = strict
        self._fault_of = fault_of
        self._targets = ["#"]  # the places that references lead to; each one's index is its new name
        self.nodes: list[tuple[str, dict[str, Any]]] = []

    def whole(self) -> dict[str, Any]:
        definitions = {}
        for index, place in enumerate(self._targets):  # which grows meanwhile
            definitions[str(index)] = self._schema(self._at(place), place)
        if not any(_is_conjunction(node) for _, node in self.nodes):
            for _, node in self.nodes:
                _close(node)
        return {"$ref": "#/$defs/0", "$defs": definitions, "x-guidance": _SPACING}

    def _schema(self, given: object, place: str) -> Schema:
        if isinstance(given, bool):
            return given
        if place.count("/") > MAX_DEPTH:
            raise SchemaError(place, f"the schema nests more than {MAX_DEPTH} deep: flatten it")
        if not isinstance(given, dict):
            raise SchemaError(place, f"a schema must be an object, not {given!r:.60}")
        node: dict[str, Any] = {}
        for keyword, value in given.items():
            node |= self._keyword(keyword, value, place)
        if not self._strict:
            _relax(node)
        self.nodes.append((place, node))
        return node

    def _keyword(self, keyword: str, value: Any, parent: str) -> dict[str, Any]:
        place = f"{parent}/{keyword}"
        if keyword in _PLAIN:
            return {keyword: value}
        if keyword in _BOUNDS:
            return {keyword: _within_floats(keyword, value)}
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            return {keyword: [self._schema(each, f"{place}/{index}") for index, each in enumerate(value)]}
        if keyword in _ONE_SCHEMA:
            return {keyword: self._schema(value, place)}
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            return {
                keyword: {
                    name: self._schema(each, f"{place}/{_escaped(name)}") for name, each in value.items()
                }
            }
        if keyword in _SCHEMA_LISTS | _SCHEMA_MAPS:
            raise SchemaError(place, f"this must be {'an object' if keyword in _SCHEMA_MAPS else 'a list'}")
        if keyword == "$ref":
            return self._reference(value, place)
        if keyword in ("pattern", "multipleOf"):
            fault = self._fault_of({keyword: value, "type": "string" if keyword == "pattern" else "number"})
            return self._unsupported(place, fault) if fault else {keyword: value}
        if keyword == "format" and str(value) in _FORMATS:
            return {keyword: value}
        if keyword == "format" and str(value) in _UNSUPPORTED_FORMATS:
            return self._unsupported(place, f"the format {value} cannot be enforced: use a pattern")
        if keyword in _UNSUPPORTED and value not in _VACUOUS.get(keyword, ()):
            return self._unsupported(place, f"{keyword} cannot be enforced: leave it out")
        return {}

    def _reference(self, target: object, place: str) -> dict[str, Any]:
        own_id = self._root.get("$id") if isinstance(self._root, dict) else None
        pointer = unquote(str(target).removeprefix(str(own_id or "").rstrip("#"))) or "#"
        if pointer.partition("/")[0] != "#":
            cause = (
                f"{target!r:.100} is no pointer into this schema, and nothing is fetched: use #/$defs/NAME"
            )
            return self._unsupported(place, cause)
        pointer = self._resource_of(place) + pointer[1:]
        if self._at(pointer) is None:
            return self._unsupported(place, f"there is nothing at {target!r:.100}")
        if pointer not in self._targets:
            self._targets.append(pointer)
        return {"$ref": f"#/$defs/{self._targets.index(pointer)}"}

    def _resource_of(self, place: str) -> str:
        """Find what "#" means at a place: the nearest schema around it that has an `$id`."""
        while place != "#":
            place = place.rpartition("/")[0]
            match self._at(place):
                case {"$id": str(name)} if not name.startswith("#"):
                    break
        return place

    def _at(self, pointer: str) -> object:
        found: object = self._root
        for step in pointer.split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): each for index, each in enumerate(found)}
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _unsupported(self, place: str, cause: str) -> dict[str, Any]:
        if self._strict:
            raise SchemaError(place, cause)
        return {}


def _relax(node: dict[str, Any]) -> None:
    """Loosen the keywords that llguidance takes only in some surroundings."""
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    if node.pop("patternProperties", None) is not None:
        node["additionalProperties"] = True
    for keyword in "minProperties", "maxProperties":
        node.pop(keyword, None)
    if not isinstance(node.get("required", []), list):  # draft 3 has `true` in the property
        del node["required"]


def _within_floats(keyword: str, bound: object) -> object:
    """Pull in a bound such as that of int64, which only makes it stricter."""
    if isinstance(bound, bool) or not isinstance(bound, int | float):
        return bound
    return max(bound, -_EXACT_INTEGERS) if "inimum" in keyword else min(bound, _EXACT_INTEGERS)


def _is_conjunction(node: dict[str, Any]) -> bool:
    """Tell whether an object may have to fit two schemas, each of which lists only some of its keys."""
    parts = len(node.keys() & {"$ref", "anyOf", "oneOf"}) + len(node.get("allOf", ()))
    return parts + bool(node.keys() & {"properties", "patternProperties", "required", "minProperties"}) > 1


def _close(node: dict[str, Any]) -> None:
    """Allow only the keys that an object lists. JSON Schema allows others, and a small model invents them."""
    listed = node.get("properties")
    required = node.get("required", [])
    wants_others = node.keys() & {
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "enum",
        "const",
    }
    if (
        listed
        and not wants_others
        and isinstance(required, list)
        and all(str(key) in listed for key in required)
    ):
        node["additionalProperties"] = False


def _escaped(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
