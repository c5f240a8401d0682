"""A constraint that cannot be kept is refused with its cause, and harms nothing else."""

import grpc
import pytest

from tests.coordinator.grammar.babbler import schema

OBJECT = {"type": "object", "properties": {"a": {}, "b": {}}}


def refusal(babbler, **fields):
    stream = babbler.rpc.start("Inference/Generate", babbler.request(**fields))
    with pytest.raises(grpc.RpcError):
        list(stream)
    assert stream.code() == grpc.StatusCode.INVALID_ARGUMENT
    return stream.details(), "anyshard-accepted" in dict(stream.initial_metadata())


def check_refused_at_once(babbler, why, **fields):
    message, accepted = refusal(babbler, **fields)
    assert why in message
    assert not accepted


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("not", {"not": {"type": "null"}}),
        ("if", {"if": {"type": "null"}, "then": False}),
        ("contains", {"contains": {"const": 1}}),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("dependentRequired", {"dependentRequired": {"a": ["b"]}}),
        ("dependentSchemas", {"dependentSchemas": {"a": False}}),
        ("dependencies", {"dependencies": {"a": ["b"]}}),
        ("unevaluatedItems", {"unevaluatedItems": False}),
        ("unevaluatedProperties", {"unevaluatedProperties": False}),
        ("$dynamicRef", {"$dynamicRef": "#node"}),
        ("$id", {"$id": "other", "type": "null"}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("multipleOf", {"multipleOf": 0.01}),
        ("multipleOf", {"multipleOf": 3, "minimum": 0}),
        ("minimum", {"minimum": 1e20}),
        ("format", {"format": "iban"}),
        ("format", {"format": "date", "pattern": "^2"}),
        ("pattern", {"pattern": "^(?!x)"}),
        ("pattern", {"pattern": r"^\x00$"}),
        ("pattern", {"pattern": "a", "enum": ["a", "b"]}),
        ("maxLength", {"pattern": "^(aa)+$", "minLength": 3, "maxLength": 3}),
        ("propertyNames", OBJECT | {"propertyNames": {"maxLength": 0}}),
        ("patternProperties", OBJECT | {"patternProperties": {"^a": False}}),
        ("minProperties", {"minProperties": 2}),
        ("maxProperties", OBJECT | {"maxProperties": 1}),
    ],
)
def test_a_keyword_that_is_not_enforced_is_named_with_its_place(babbler, keyword, value):
    message, accepted = refusal(babbler, **schema({"properties": {"p": {"items": value}}}))
    assert not accepted
    assert "at $.p[], " in message
    assert keyword in message.partition("cannot be enforced")[0]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


LOOP = {"properties": {"next": {"$ref": "#"}}, "required": ["next"]}
# Each step doubles the number of ways through it.
DOUBLING = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    ("why", "value"),
    [
        ("must be an object or a boolean", [1]),
        ("type has an invalid value", {"type": "text"}),
        ("minLength has an invalid value", {"minLength": -1}),
        ("required has an invalid value", {"required": [1]}),
        ("is not a JSON pointer into this schema", {"$ref": "other.json"}),
        ("is not a JSON pointer into this schema", {"$ref": "#/$defs/missing"}),
        ("leads back to the same schema", {"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        ("unsatisfiable", False),
        ("unsatisfiable", {"enum": []}),
        ("unsatisfiable", {"type": "string", "const": 1}),
        ("unsatisfiable", {"type": "integer", "minimum": 0.2, "maximum": 0.8}),
        ("unsatisfiable", {"type": "array", "minItems": 2, "maxItems": 1}),
        ("unsatisfiable: at $.a,", {"required": ["a"], "additionalProperties": False}),
        ("every value must hold another", LOOP),
        ("nested", nested(100)),
        ("4096 alternatives", {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 13}),
        ("the limit is 1", {"description": "x" * 2**20}),
        ("more than 2 s of CPU time", {"$ref": "#/$defs/0", "$defs": DOUBLING}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_schemas(babbler, why, value):
    check_refused_at_once(babbler, why, **schema(value))


@pytest.mark.parametrize(
    ("why", "constraint"),
    [
        ("the JSON schema", {"json_schema": "{"}),
        ("never closed", {"regex": "(a"}),
        ("closes nothing", {"regex": "a)"}),
        ("out of order", {"regex": "[z-a]"}),
        ("follows nothing", {"regex": "a**"}),
        (r"backreference \1", {"regex": r"(a)\1"}),
        (r"escape \b", {"regex": r"\ba"}),
        (r"escape \p", {"regex": r"\p{L}"}),
        ("flags", {"regex": "(?i)a"}),
        ("only at the start", {"regex": "a^b"}),
        ("only at the end", {"regex": "(a$)b"}),
        ("more than 64 deep", {"regex": "(" * 100_000}),
        ("unsatisfiable", {"regex": r"a[^\s\S]"}),
        ("there are none", {"choice": {}}),
        ('"a" is not defined', {"grammar": "root ::= a"}),
        ("never end", {"grammar": 'root ::= "a" root'}),
        ("temperature", {"grammar": 'root[temperature=0.5] ::= "a"'}),
        ("constraint", {"grammar": "root ::= " + "(" * 500_000}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bad_constraints(babbler, why, constraint):
    check_refused_at_once(babbler, why, constraint=constraint)


def test_a_reply_must_be_able_to_end(babbler):
    check_refused_at_once(babbler, "ignore_eos", constraint={"regex": "a"}, ignore_eos=True)
    message, accepted = refusal(babbler, constraint={"regex": "a"}, min_tokens=3)
    assert accepted
    assert "no token can come next" in message


def test_the_server_is_none_the_worse(babbler):
    assert babbler.say(constraint={"regex": "fine"})[0]["text"] == "fine"
