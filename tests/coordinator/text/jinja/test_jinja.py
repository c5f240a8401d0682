"""Compares the template engine with jinja2 as transformers configures it, through jinja_driver."""

import json
import random
import subprocess

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from tests.support.processes import BIN_DIR

VARIABLES = {
    "s": " \u3000Straße, héllo 😀 wORLD-wide\x1c\n",
    "odd": 'it\'s "q" \\ \b\f\r\t\0\x7f\x85\xa0\xad\u2028é😀\U000e0001 <&> {{ 1 + 1 }} {% raw %}',
    "l": [3, 1, 2],
    "d": {"z": 1, "a": [True, None, 1.5], "items": {"type": "string"}, "B": {}, "pop": 0},
    "people": [{"n": "bo", "age": 9, "tags": ["x"]}, {"n": "Al", "age": 30}, {"n": "al", "age": 9}],
    "floats": [0.0, -0.0, 1.0, 0.1, 1e-4, 1e-5, 1e15, 1e16, 123456789.125, 5e-324, 1.7e308],
    "big": [2**63 - 1, 2**63, 2**64, -(2**63), -(10**30)],
    "nil": None,
}

# Each is printed on its own, and must succeed. Indented lines continue the one before.
EXPRESSIONS = (
    r"""
s, odd, l, d, floats, big, nil, true, (1,), (), "it's", [nope]
nope
'a\n\x41\u00e9\U0001F600\101\q\'' "b" ~ 1_000 ~ 1e3 ~ 2.5E-1
{'a': {'b': 1}, 2: 3, none: 4, true: 5, 1: 6, 'a': 7,}
1 + 2 * 3 - 4, 7 / 2, -7 // 2, 7 % -3, -7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, true + 1
1 ~ 2 * 3 ~ nope ~ none, 'a' + 'b' ~ 1, 'ab' * 2, 3 * [1], 'a' * -1, l + [4], (1,) + (2,),
    -l[0] | abs
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' < 'é', [1, 2] <= [1, 3], [1] == (1,), d == dict(d)
1 in l, 4 not in l, 'é' in s, 'z' in d, 1 in nope, nope == nope, nope == none, not 1 in l
0 or 'x', '' and 1, nope or nil, 1 and [], not d, not {}, 1 if nil else 2 if l else 3, (1 if nil)
l[0], l[-1], l[3], l.1, s[2], s[-3], s[99], people.0.tags.0, d['z'], d.z, d[1], nil.a, nil[0], s.a
d.items is callable, d['items'], d.B['items'] is callable, d.pop is defined, d['pop']
s[2:8], s[-9:], s[:-99], s[5:2], s[::-1], s[1::3], s[20:2:-2], l[1:], l[::-1], l[-9:9], l[:0:-1]
s.strip(), s.lstrip(), s.rstrip('\n\x1ce'), '😀a😀'.strip('😀'), s.strip(none), s | trim
s.split(), s.split('l'), s.split(none, 1), s.rsplit(none, 1), s.rsplit('l', 1),
    ''.split(','), ''.split()
odd.splitlines(), 'a\r\nb\n'.splitlines(true), s.partition('l'), s.rpartition('l'),
    s.rpartition('?')
s.upper(), s.lower(), s.title(), s | title, 'éA b' | capitalize, 'İ' | lower, 1 | upper,
    'ß'.capitalize()
s.startswith(' '), s.endswith(('a', '\n')), s.startswith('S', 2), 'ab'.removeprefix('a'),
    'ab'.removesuffix('a')
s.find('l'), s.rfind('l'), s.find('?'), s.find('l', 13), s.index('😀'), s.count('l'), s.count('')
s.replace('l', 'LL'), s.replace('l', '', 1), 'é😀'.replace('', '-'), 'aa'.replace('a', ''),
    121 | replace(1, 3)
'-'.join(['a', 'b']), '{} {{}} {x}'.format(l, x=nil), '{1}{0}'.format(1, 2),
    '%s%% %d %r' % (l, 2, 'a'), '%s' | format(1)
d.get('z'), d.get('y'), d.get('y', 2), d.keys() | list, d.values() | list,
    d.items() | list, l.index(2), l.count(1)
d | tojson, odd | tojson, odd | tojson(true), floats | tojson, big | tojson, {1: (2,),
    none: 3} | tojson
d | tojson(indent=2), d | tojson(indent=0), d | tojson(separators=(',', ':'),
    sort_keys=true), [] | tojson(indent='\t')
nope | default('x'), nil | default('x'), '' | d('x', true), 0 | default(1, boolean=true),
    nope | default
s | length, d | count, nope | length, d | list, 'é😀' | list, l | first, l | last,
    s | first, [] | last, d | last
l | reverse | list, 'é😀' | reverse, l | sort, l | sort(true), l | min, l | max, l | sum,
    [] | max, ['a', 'B'] | max
d | dictsort, d | dictsort(true, reverse=true), {'a': 2, 'b': 1} | dictsort(by='value'),
    d | items | list, nope | items | list
people | sort(attribute='n'), people | unique(attribute='n') | list, people | sum('age'),
    people | join('/', 'n'), l | join
people[:1] | map(attribute='tags.0') | list, people | map(attribute='tags',
    default=0) | list, l | map('string') | list
people | selectattr('age', 'equalto', 9) | list, people | rejectattr('tags') | list,
    people | selectattr('tags', 'defined') | first
l | select('odd') | list, l | reject('in', [1]) | list, [0, 1] | select | list,
    l | select('>', 1) | list, nil | select | list
'yes' if [] | select else 'no', l | select is sequence, l | select is iterable
'12' | int, ' 1.9 ' | int, 'x' | int(7), -2.9 | int, nil | int, true | int, '1e2' | float,
    'x' | float, -3 | abs
2.5 | round, 2.675 | round(2), 3 | round, 2.1 | round(0, 'ceil'), 2.19 | round(1, 'floor')
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>')
odd | e | string ~ '', ('<' | safe + '<') ~ '', ('>' + '<' | safe) ~ '', '<' | safe ~ '<'
3 is odd, 3 is even, 9 is divisibleby 3, 1 is in l, 1 is eq 1, 1 is ne(1), 1 is lt 2,
    nil is sameas none, 0 is sameas false
range(3) | list, range(1, 9, 4) | list, range(3, 0, -1) | list, dict(a=1), dict([('a', 1)],
    b=2), namespace({'a': 1}).a
range(*l[1:]) | list, dict(x=1, **d), s.split(*['l'], **{'maxsplit': 1})
strftime_now('%Y') | length, strftime_now is defined, 1 | nonesuch if false else 2
""".replace("\n    ", " ")
    .strip()
    .split("\n")
)

KINDS = "nope, nil, true, false, 1, big[2], 1.5, s, l, (1,), d, range, namespace()"
TESTS = "defined undefined none boolean true false integer float number string mapping iterable"

STATEMENTS = [
    *(
        "{% for x in [" + KINDS + "] %}{{ x is " + test + " }}{% endfor %}"
        for test in [*TESTS.split(), "sequence", "callable", "not none"]
    ),
    "{% for x in l %}{% if x == 1 %}a{% elif x == 2 %}b{% else %}c{% endif %}{% endfor %}",
    "{% for x in l %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop['index'] }}{% endfor %}",
    "{% for x in l if x > 1 %}{{ x, loop.last, loop.length }}{% else %}none{% endfor %}",
    "{% for x in nope %}a{% else %}b{% endfor %}{% for c in 'é😀' %}{{ c }},{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}"
    "{% endfor %}",
    "{% for x in l %}{% for y in l %}{% if y == 1 %}{% break %}{% endif %}{{ loop.index }}"
    "{% endfor %}"
    "{% if x == 1 %}{% continue %}{% endif %}{{ loop.index }}{% endfor %}",
    "{% for x in l %}{% break %}{% else %}else{% endfor %}",
    "{% set n = namespace(done=false) %}{% for x in l if not n.done %}{{ x }}"
    "{% set n.done = x == 1 %}{% endfor %}",
    "{% set a = 0 %}{% for x in l %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% if true %}{% set l = l[1:] %}{% endif %}{{ l }}{% set a, b = l %}{% set c = a, b %}{{ c }}",
    "{% set g = l | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set a %} x{{ l }}{% set b = 1 %} {% endset %}{% set c | trim | upper %}{{ a }}"
    "{% endset %}{{ a, b, c }}",
    "{% filter upper %}a{{ s }}{% endfilter %}{% with a = 1, l = l[0] %}{{ a, l }}{% endwith %}"
    "{{ a, l }}",
    "{% generation %}a{% set b = 1 %}{% endgeneration %}{{ b }}",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ f(1) }}{{ f(c=2) }}"
    "{{ f(1, nope) | length }}",
    "{% macro f(n) %}{{ n }}{{ g(n - 1) if n }}{% endmacro %}{% macro g(n) %}{{ f(n) }}"
    "{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ x }}{{ y }}{% set y = 5 %}{% endmacro %}{% set y = 1 %}{% for x in l %}"
    "{{ f() }}{% endfor %}{{ y }}",
    "{% macro f(a) %}{% macro g() %}{{ a }}{% endmacro %}{{ g() }}{% endmacro %}{{ f(1) }}"
    "{% set t = s.strip %}{{ t() }}",
    # Longer values grow in place, which must not show in those that share their start.
    "{% set a = 'x' * 300 + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}"
    "{{ a, b, c, b[1:] + b, b + 'd' }}",
    "{% set a = [0] * 30 + [1] %}{% set b = a + [a] %}{% set c = a + [3] %}{{ a, b, c }}",
    "a\r\nb\rc { } {{ '}}' }}{{ {'a': {'b': 1}} }}{# {{ #}\n\n",
    "  {% raw %}\n {{ a }} {% if %}\n  {% endraw %}\n {%- raw -%} b {%- endraw -%} c",
]

FAILURES = r"""
nope.a
nope[0]
nope + 1
nope()
nope | tojson
nope | int
'a' + 1
'a' + nil
1 < 'a'
1 / 0
1 in 1
1 in s
nil | length
nil | list
nil[1:]
l[::0]
l | select | length
l | items | list
l.append(1)
d.update(a=1)
s.split('')
s.strip(1, 2)
'-'.join(l)
{[]: 1}
'%s %s' % 1
s | nonesuch
1 +
""".strip().split("\n")


def render(sources):
    """The output for each source, or an exception."""
    jobs = "".join(json.dumps({"template": s, "variables": VARIABLES}) + "\n" for s in sources)
    lines = subprocess.check_output([BIN_DIR / "jinja_driver"], input=jobs, text=True).splitlines()
    results = [(code, bytes.fromhex(text).decode()) for code, text in (x.split(":") for x in lines)]
    return [text if code == "0" else ValueError(text) for code, text in results]


def reference(source):
    return _compile_jinja_template(source).render(**VARIABLES)


@pytest.mark.parametrize("source", ["{{ " + e + " }}" for e in EXPRESSIONS] + STATEMENTS)
def test_renders_as_jinja2_does(source):
    assert render([source]) == [reference(source)]


@pytest.mark.parametrize("source", ["{{ " + e + " }}" for e in FAILURES])
def test_fails_where_jinja2_does(source):
    with pytest.raises(Exception):  # noqa: B017, PT011
        reference(source)
    assert isinstance(render([source])[0], ValueError)


def test_white_space_control():
    rng = random.Random(0)

    def piece():
        left, right = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", "+"])
        tags = [
            f"{{%{left} set a = 1 {right}%}}",
            f"{{#{left} c {right}#}}",
            f"{{{{{left} 1 {right.strip('+')}}}}}",
        ]
        return rng.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "\u00a0", "x"])

    sources = ["".join(piece() for _ in range(10)) for _ in range(500)]
    for source, output in zip(sources, render(sources), strict=True):
        assert output == reference(source), source
