"""Whatever a model draws under a constraint satisfies it, and what satisfies it can be drawn."""

import datetime
import ipaddress
import json
import random
import re
import uuid

import jsonschema
import pytest

from tests.coordinator.grammar.babbler import schema
from tests.coordinator.grammar.random_schemas import PATTERNS, Schemas

CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER


def check_random_schemas(babbler, seeds):
    unfinished = 0
    for seed in seeds:
        wanted = Schemas(seed).root()
        validator = jsonschema.Draft202012Validator(wanted, format_checker=CHECKER)
        for choice in babbler.say(seed, n=2, **schema(wanted)):
            if choice["finish"] == "STOP":
                assert validator.is_valid(json.loads(choice["text"])), (wanted, choice["text"])
            else:
                unfinished += 1
    assert unfinished == 0


def test_random_schemas(babbler):
    check_random_schemas(babbler, range(100))


@pytest.mark.full
def test_a_thousand_random_schemas(babbler):
    check_random_schemas(babbler, range(100, 1100))


def texts(babbler, n=12, **fields):
    choices = babbler.say(n=n, **fields)
    assert {choice["finish"] for choice in choices} == {"STOP"}
    return [choice["text"] for choice in choices]


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", datetime.date.fromisoformat),
        ("time", datetime.time.fromisoformat),
        ("date-time", datetime.datetime.fromisoformat),
        ("uuid", uuid.UUID),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
    ],
)
def test_formats(babbler, name, parse):
    values = {parse(json.loads(text)) for text in texts(babbler, 64, **schema({"format": name}))}
    assert len(values) > 32


def test_json_object(babbler):
    for text in texts(babbler, 32, constraint={"json_object": True}):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    "regex", [*PATTERNS, r"[\s\S]{40,50}", r"a{,x|\x41[\]\-]\u00e9(?P<n>.)", ""]
)
def test_regex(babbler, regex):
    for text in texts(babbler, constraint={"regex": regex}):
        assert re.fullmatch(regex, text, re.ASCII)


def random_regex(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        unit = rng.choice(["a", "b", "[ab]", "[bc]"])
    else:
        parts = [random_regex(rng, depth - 1) for _ in range(rng.randint(1, 3))]
        unit = "(" + rng.choice(["", "|"]).join(parts) + ")"
    return unit + rng.choice(["", "", "?", "*", "+", "{2,}", "{0,2}", "{1,2}", "{2}"])


def test_random_regexes(babbler):
    """The first two are ones that XGrammar gets wrong when it is given them as they are."""
    rng = random.Random(0)
    eager = {"logit_bias": {str(babbler.end): 1}}
    for regex in ["a|a{1,2}", "a(bc{1,3})?", *(random_regex(rng, 2) for _ in range(60))]:
        for text in texts(babbler, constraint={"regex": regex}, sampling=eager):
            assert re.fullmatch(regex, text), regex


def test_choice(babbler):
    choices = ["yes", "yes, but", "", 'a "b"\n', "日本"]
    fields = {"constraint": {"choice": {"texts": choices}}, "sampling": {"logit_bias": {}}}
    assert set(texts(babbler, 128, **fields)) == set(choices)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= term ("+" term)?\nterm ::= [0-9] | "(" root ")"',
        'start: term ("+" term)?\nterm: /[0-9]/ | "(" start ")"',
    ],
    ids=["ebnf", "lark"],
)
def test_grammar(babbler, grammar):
    for text in texts(babbler, constraint={"grammar": grammar}):
        while "(" in text:
            text, count = re.subn(r"\(\d(\+\d)?\)", "0", text)
            assert count
        assert re.fullmatch(r"\d(\+\d)?", text)


PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "home": {"type": "string", "format": "uri", "maxLength": 2083},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 100}},
        "mood": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        "code": {"type": "string", "pattern": "^x-"},
        "parent": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        "pair": {"items": [{"type": "integer"}, {"const": {"k": [1]}}], "additionalItems": False},
    },
    "required": ["name"],
    "additionalProperties": {"type": "boolean"},
}
ADA = {
    "name": 'Ada "é" 😀\n',
    "age": 150,
    "home": "https://a.example/b?c=%20#d",
    "tags": ["", "x y"],
}
ADA |= {"mood": 0.25, "code": "x-any thing", "parent": {"name": "B", "parent": None}}
ADA |= {"pair": [-5, {"k": [1]}], "names": True, "nam": False}


@pytest.mark.parametrize(
    "style", [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
)
def test_the_usual_ways_to_write_json_are_open(babbler, style):
    assert babbler.allows(json.dumps(ADA, ensure_ascii=False, **style), **schema(PERSON))
    assert babbler.allows(json.dumps(ADA, **style), constraint={"json_object": True})


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "A"',
        '{"name": "A"} ',
        '{"name": "A", "age": 151}',
        '{"name": "A", "name": true}',
        '{"name": "A",\n\n"age": 1}',
        '{"name": "A",' + " " * 40 + '"age": 1}',
        '{"name": "A", "tags": ["\t"]}',
    ],
)
def test_other_texts_are_not(babbler, text):
    assert not babbler.allows(text, **schema(PERSON))


def test_a_discriminator_is_written_though_it_has_a_default(babbler):
    pets = {name: {"properties": {"kind": {"const": name, "default": name}}} for name in "ab"}
    union = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in pets], "$defs": pets}
    union["discriminator"] = {"propertyName": "kind"}
    assert {json.loads(text)["kind"] for text in texts(babbler, 32, **schema(union))} == {"a", "b"}


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
ZOD_EMAIL += r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("wanted", "allowed", "barred"),
    [
        ({"pattern": r"\S"}, "Paris", " "),
        ({"pattern": "[0-9]", "minLength": 8}, "1 and more", "1 more"),
        ({"maxLength": 100}, "\n".join(3 * [32 * "a"]), "\n".join(3 * [33 * "a"])),
        ({"maxLength": 100}, 100 * "a", 101 * "a"),
        ({"maxLength": 2000}, 15 * 'say("a")\n', 1000 * "a\n" + "a"),
        ({"minLength": 40}, 45 * "a" + "\n\n", "\n" + 38 * "a"),
        ({"minLength": 10, "maxLength": 100}, 10 * "a" + "\n", "a\n"),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"minimum": 0, "exclusiveMinimum": False}, 0, -1),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, None, 1),
        ({"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"format": "cuid", "pattern": "^c[0-9]$"}, "c1", "c12"),
        ({"format": "uuid4"}, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1, version=1))),
        ({"format": "base64"}, "YWJjZA==", "YWJjZA"),
        ({"format": "ipvanyaddress"}, "::1", "1.2.3"),
        ({"format": "path"}, "a/b", 1),
        ({"format": "uri"}, "https://a.b?x=%2f", "a.b"),
    ],
)
def test_what_schemas_of_libraries_mean(babbler, wanted, allowed, barred):
    assert babbler.allows(json.dumps(allowed), **schema(wanted))
    assert not babbler.allows(json.dumps(barred), max_tokens=4000, **schema(wanted))


def test_a_stop_string_does_not_cut_json_short(babbler):
    assert texts(babbler, 1, stop=["Par"], **schema({"const": "Paris"})) == ['"Paris"']
