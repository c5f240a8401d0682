"""Seeded JSON Schemas, each of which is satisfiable and uses only keywords that are enforced."""

import random

NAMES = ["a", "ab", "name", "type", "item", "x-y", "Z_9"]
ODD_NAMES = ["", "é", 'q"', "a/b", "two words", "\\", "$ref"]
CONSTANTS = [
    None,
    True,
    False,
    0,
    -3,
    2.5,
    1e30,
    "s",
    "é😀",
    'a"\\\nb',
    [],
    [1, "x"],
    {"k": [None]},
]
PATTERNS = [
    r"^[a-z]+$",
    r"^\d{3}-\d{2,4}$",
    r"^(yes|no|maybe so)$",
    r"^[A-Z][a-z]*( [A-Z][a-z]*){0,2}$",
    r"^x",
    r"\]$",
    r"[0-9a-f]{6}",
    r"^[^aeiou]{1,40}$",
    r'^"[^"]*"$',
    r"^a\\b\n?\tc$",
    r"^(?:é|[日-月]|\u00e0)+\.$",
    r"^.{2,5}$",
    r"^\w+@\w+\.(com|org)$",
    r"^-?(0|[1-9]\d*)(\.\d+)?$",
    r"^a$|^(b|)c{2}$",
]
STRETCHY = [r"^[a-z]+$", r"^\d*x\w*$", r"^(a+b)+$", r"^[a-z]+(-[a-z]+)*$", r"^x(yy|z+)?.$"]
FORMATS = ["date", "time", "date-time", "duration", "uuid", "email", "hostname", "uri"]
FORMATS += ["ipv4", "ipv6"]


class Schemas:
    """With `tame`, it keeps to what every format of calls can write."""

    def __init__(self, seed, tame=False):
        self.rng = random.Random(seed)
        self.tame = tame
        self.definitions = {}

    def root(self, kind=None):
        return (kind or self.any)(3) | {"$defs": self.definitions}

    def some(self, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < 0.5}

    def any(self, depth):
        kinds = [self.integer, self.number, self.string, self.string, self.listed, self.plain]
        if depth > 0:
            kinds += [self.array, self.object, self.object, self.mapping, self.reference]
            kinds += [self.union, self.one_of, self.all_of, self.recursive]
        return self.rng.choice(kinds)(depth - 1)

    def plain(self, _):
        types = ["null", "boolean", "integer", "number", "string", "array", "object"]
        return self.rng.choice(
            [{}, {"type": self.rng.choice(types)}, {"type": self.rng.sample(types, 2)}]
        )

    def bounds(self, low, high):
        lower = self.rng.choice(["minimum", "exclusiveMinimum"])
        return self.some(**{lower: low, self.rng.choice(["maximum", "exclusiveMaximum"]): high})

    def integer(self, _):
        rng = self.rng
        low = rng.choice([0, -1, 0.5, rng.randint(-2000, 2000), -(2**53) + 1, 10**12])
        if rng.random() < 0.2:
            bounds = rng.choice([{}, {"minimum": low, "maximum": low + 300}])
            return {"type": "integer", "multipleOf": rng.choice([1, 3, 10, 97]), **bounds}
        return {"type": "integer", **self.bounds(low, low + rng.choice([3, 10, 999, 10**7]))}

    def number(self, _):
        low = self.rng.choice([0, -1, 0.1, -273.15, 1e-9, 1e10, self.rng.uniform(-100, 100)])
        width = self.rng.choice([0.001, 0.3, 1, 180, 1e6]) if low < 1e9 else 50
        return {"type": "number", **self.bounds(low, low + width)}

    def string(self, _):
        rng = self.rng
        least = rng.choice([0, 1, 3])
        length = self.some(minLength=least, maxLength=least + rng.choice([0, 2, 9, 40, 200]))
        more = [length, length, {"pattern": rng.choice(PATTERNS)}, {"format": rng.choice(FORMATS)}]
        more.append({"pattern": rng.choice(STRETCHY), "minLength": 2, "maxLength": 6})
        return {"type": "string", **rng.choice(more)}

    def listed(self, _):
        values = self.rng.sample(CONSTANTS, 3)
        return self.rng.choice(
            [
                {"enum": values},
                {"const": values[0]},
                {"type": "integer", "enum": [*values, 7, 70], "maximum": 9},
            ]
        )

    def array(self, depth):
        least = self.rng.randrange(3)
        schema = {"type": "array", "items": self.any(depth)}
        schema |= self.some(minItems=least, maxItems=least + self.rng.randrange(3))
        if self.rng.random() < 0.3:
            schema["prefixItems"] = [self.any(depth) for _ in range(2)]
            schema |= self.some(items=False)
        return schema

    def object(self, depth):
        names = self.rng.sample(NAMES if self.tame else NAMES + ODD_NAMES, self.rng.randrange(5))
        schema = {"type": "object", "properties": {name: self.any(depth) for name in names}}
        schema["required"] = [name for name in names if self.rng.random() < 0.6]
        return schema | self.some(
            additionalProperties=self.rng.choice([False, False, True, self.integer(0)])
        )

    def mapping(self, depth):
        values = self.any(depth)
        ways = [{"additionalProperties": values}]
        ways.append({"patternProperties": {"^k[0-9]$": values}, "additionalProperties": False})
        ways.append({"propertyNames": {"enum": ["p", "q"]}, "additionalProperties": values})
        return {
            "type": "object",
            **self.rng.choice(ways),
            **self.some(minProperties=1, maxProperties=2),
        }

    def define(self, make):
        name = f"D/{len(self.definitions)}"
        pointer = {"$ref": "#/$defs/" + name.replace("/", "~1")}
        self.definitions[name] = {}
        self.definitions[name] = make(pointer)
        return pointer

    def reference(self, depth):
        return self.define(lambda _: self.any(depth)) | self.some(description="Beside it.")

    def recursive(self, depth):
        def node(itself):
            ways = [
                {"type": "array", "items": itself, "maxItems": 1},
                {"anyOf": [itself, {"type": "null"}]},
            ]
            properties = {"value": self.any(depth - 1), "next": self.rng.choice(ways)}
            return {"type": "object", "properties": properties, "required": ["value", "next"]}

        return self.define(node)

    def union(self, depth):
        if self.tame:
            return {"anyOf": [self.rng.choice([self.string, self.array])(0), {"type": "null"}]}
        return {"anyOf": [self.any(depth) for _ in range(self.rng.randint(1, 3))]}

    def one_of(self, depth):
        def tagged(tag):
            schema = self.object(depth - 1)
            schema["properties"]["kind"] = {"const": tag}
            schema["required"].append("kind")
            return self.define(lambda _: schema)

        by_type = [
            self.integer(0),
            {"type": "boolean"} if self.tame else self.string(0),
            self.array(0),
        ]
        return {"oneOf": self.rng.choice([by_type, [tagged("cat"), tagged("dog")]])}

    def all_of(self, depth):
        base = {"type": "object", "properties": {"n": {"type": "number"}, "v": self.any(depth)}}
        narrower = {"properties": {"n": {"type": "integer", "maximum": 9}}, "required": ["n"]}
        pointer = self.define(lambda _: base)
        return self.rng.choice([{"allOf": [pointer, narrower]}, pointer | narrower])
