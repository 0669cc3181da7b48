"""These schemas are as pydantic, zod and MCP servers write them."""

DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
EMAIL = {
    "type": "string",
    "format": "email",
    "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}

FAULTY_PROPERTIES = [
    {"$ref": "#/$defs/missing"},
    {"$ref": "other.json#/a"},
    {"$ref": None},
    {"type": "STRING", "description": None, "enum": None},
    {"type": ["str", None], "required": True},
    {"type": "any", "title": 1, "examples": "a"},
    {"type": None, "anyOf": []},
    {"type": "string", "pattern": "(", "maxLength": "9", "enum": []},
    {"type": "array", "items": "string", "uniqueItems": "yes"},
    {"type": "array", "items": None},
    {"type": "array", "items": [{"type": "text"}, None]},
    {"type": "object", "properties": None, "required": None},
    {"type": "object", "properties": [], "additionalProperties": "no"},
    {"type": "object", "patternProperties": {"(": {}}, "$id": 1},
    {"anyOf": [None, "string"], "oneOf": {}},
    "string",
    None,
    True,
]
_A = {"a": {"type": "string"}}
FAULTY_ROOTS = [
    {"type": "object", "properties": _A, "required": None},
    {"type": "dict", "properties": _A, "required": "a"},
    {"type": "OBJECT", "properties": _A, "required": ["a", "a", 1]},
    {"type": "object", "properties": _A, "required": True},
    {"type": "object", "properties": None},
    {"type": "object", "properties": ["a"]},
    {"type": None, "properties": _A, "$defs": None},
    {"type": "object", "properties": _A, "required": ["b"], "additionalProperties": False},
    {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["a"]},
    {"properties": {"a": {"prefixItems": [{"properties": "b", "maxLength": "c"}, "d"]}}},
    {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"required": None}}},
    {"$ref": "#/definitions/missing"},
    {"$ref": "#"},
    [],
]
