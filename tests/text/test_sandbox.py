"""Chat templates as untrusted programs."""

import re
import sys

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.text.capped import CHAT, complaints, render

capped = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap a process's memory")

BIG = "{% set big = 'x' * 10**6 %}{% set ns = namespace(x=big) %}"


def repeated(start, step):
    return (
        f"{BIG}{{% set ns.x = {start} %}}{{% for i in range(99999) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


HUGE_VALUES = [
    "'x' * 10**10",
    "10**10 * [1]",
    "[big] * 9999",
    "9**(9**9)",
    "('f' * 10**6) | int(base=16)",
    "1 | round(-10**9)",
    "'x' | center(10**10)",
    "'x'.ljust(10**10)",
    "('x' | safe).zfill(10**10)",
    "('\\n' * 9999) | indent(big, blank=true)",
    "'a\\nb' | indent(width=10**10)",
    "'%9999999999d' % 1",
    "'%0-9999999999d' | format(1)",
    "'%.*f' % (10**9, 1.5)",
    "('%(a)s' * 9999) % {'a': big}",
    "'%9999999999d' is odd",
    "'{:9999999999}'.format(1)",
    "'{a:{b}}'.format_map({'a': 1, 'b': 10**10})",
    "('{0.x}' * 9999).format(ns)",
    "[1] | tojson(indent=10**10)",
    "range(9999) | list | tojson(separators=(big, ''))",
    "big | replace('x', big)",
    "big.replace('', big)",
    "big.join(big)",
    "range(9999) | map('string') | join(big)",
    "([ns] * 9999) | join(attribute='x')",
    "range(9999) | map('center', 10**6) | list",
    "range(9999) | map(attribute='no', default=big) | list",
    "range(9999) | groupby('no', default=big)",
    "[[big]] | sort(attribute='0,' * 9999)",
    "[1] | batch(10**10, 0) | list",
    "[1] | slice(10**10, big) | list",
    "([[1]] * 40000) | sum(start=[])",
    "big.rfind(big[:9999] ~ 'y' ~ big[:9999])",
    "big | trim('y' * 10**6 ~ 'x')",
    "('日' * 10**6) | list",
    "cycler(*('日' * 10**6))",
    " ~ ".join(["big"] * 600),
]
HUGE = [
    *(f"{BIG}{{{{ {each} }}}}" for each in HUGE_VALUES),
    repeated("'x'", "ns.x ~ ns.x"),
    repeated("'x'", "ns.x + ns.x"),
    repeated("[1]", "ns.x + ns.x"),
    repeated("3", "ns.x * ns.x"),
    repeated("3", "ns.x - -ns.x"),
    repeated("1", "[ns.x, ns.x]"),
    repeated("1", "dict(a=ns.x, b=ns.x)"),
    repeated("1", "(ns.x,)"),
    repeated("'\"'", "ns.x | tojson"),
    repeated("[1]", "ns.x | map('int')"),
    repeated("1", "namespace(last=ns.x, text=big ~ i)"),
    repeated("1", "namespace(last=ns.x, text=big[i:])"),
    repeated("1", "namespace(last=ns.x, text=(big ~ ' y').split('y')[:1])"),
    BIG + "{% set own = [] %}{% for i in range(9999) %}{% set x = own.append(big) %}{% endfor %}",
    BIG + "{% for i in range(9999) %}{{ big }}{% endfor %}",
    BIG + "{% set x %}{% for i in range(9999) %}{{ [big] }}{% endfor %}{% endset %}",
    "{% for i in range(9999) %}{% filter center(10**6) %}{% endfilter %}{% endfor %}",
    "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
]
ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set x = f(n - 1) + f(n - 1) %}{% endif %}{% endmacro %}"
    "{{ f(99) }}",
    "{% for n in [60] recursive %}{% if n %}{% set x = loop([n - 1] * 2) %}{% endif %}{% endfor %}",
    BIG + "{{ range(99999) | map('string') | select('in', big) | list }}",
    BIG + "{{ big | map(attribute='0.' * 99999) | list }}",
]
FORBIDDEN = [
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ("{{ " + "(" * 9999 + " }}", "not valid Jinja"),
    ("{{ 1 }}" * 2**16, "more than 262,144 characters"),
    ("{% include 'config.json' %}", "cannot use others"),
    ("{{ range(10**9) }}", "Range too big"),
    ("{{ lipsum(10**9) }}", "undefined"),
    ("{{ strftime_now('%9999Y' * 9999) }}", "too long"),
    ("{{ 'x'.encode('punycode') }}", "unsafe"),
    ("{{ '\t'.expandtabs(10**9) }}", "unsafe"),
    ("{{ (1).to_bytes(10**10, 'big') }}", "unsafe"),
    ("{{ dict.update(messages[0], role='system') }}", "no attribute"),
    ("{{ raise_exception.__globals__.json }}", "unsafe"),
    ("{{ (range | attr('__globals__')).re }}", "unsafe"),
    ("{{ '{0.__class__.__base__}'.format(messages) }}", "unsafe"),
    ("{{ messages[0].__class__.__base__ }}", "unsafe"),
    ("{{ (messages | select).gi_frame.f_back }}", "unsafe"),
    ("{{ messages.append(1) }}", "only its own list"),
    ("{{ messages.pop() }}", "only its own list"),
    ("{% set a = [] %}{% set b = [a] * 9999 %}{{ a.append(1) }}", "no other holds it"),
    ("{% set a = [] %}{{ a.append(a) }}", "no other holds it"),
    (
        "{% set a = [] %}{% macro f(b) %}{{ b.append(1) }}{% endmacro %}{{ f(a) }}",
        "holds",
    ),
    ("{{ namespace()._values.clear() }}", "unsafe"),
]


@capped
def test_a_huge_value_is_refused_before_it_is_built():
    for template, said in complaints(HUGE, seconds=30).items():
        assert re.search("template (builds|formats)", said), template


@capped
def test_a_template_that_would_never_end_is_stopped():
    for template, said in complaints(ENDLESS, seconds=0.02).items():
        assert "template runs for more than" in said, template


@capped
def test_what_a_template_may_not_do():
    said = complaints([template for template, _ in FORBIDDEN], seconds=30)
    for template, complaint in FORBIDDEN:
        assert complaint in said[template], template[:100]


def test_the_limits_change_no_result():
    template = """
        {% macro row(a, b=2) %}{{ a ~ b ~ varargs ~ kwargs }}{{ caller(3) if caller }}{% endmacro %}
        {% call(n) row(1, 2, *'ab', c=[1]) %}{{ n ** 3 // 2 - 1 }}{% endcall %}
        {% filter upper %}{{ '%-5s|%03d' % ('a', 7) }}{{ '{:>4}{x}'.format(1, x=2) }}{% endfilter %}
        {% set a, b = words[1:3] %}{% set text | trim %} {{ a + b }} {% endset %}{{ text * 2 }}
        {% for x in [[1, [2]], 3] if x recursive %}{% endfor %}
        {% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else loop.depth }}
        {% endfor %}{{ words | map('title') | reject('in', ['B']) | join('-') | center(12) }}
        {{ words | batch(2, 0) | sum(start=[]) }}{{ words | reverse | first }}{{ 2.55 | round(1) }}
        {{ messages | groupby('role') | map(attribute='grouper') | sort }}{{ 1 < 2 < 3 is odd }}
        {{ '<' | safe + '<' }}{{ 'a\nb' | indent(2) }}{{ '+'.join(words | unique) }}
        {{ messages[0].get('no', {'k': (1,)}) }}{{ messages[0].items() | list }}{{ messages[0].no }}
    """
    variables = {"words": ["a", "b", "c"]}
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    expected = plain.from_string(template).render(variables, messages=CHAT)
    assert render(template, **variables) == expected


def test_a_template_may_change_its_own_lists():
    template = (
        "{% set ns = namespace(ids=[]) %}{% set seen = [0] %}{% for i in range(1, 4) %}"
        "{% set _ = ns.ids.append({'id': i}) %}{% set _ = seen.append(i) %}{{ seen | length }}"
        "{% endfor %}{{ ns.ids.pop(0) }}{{ ns.ids | map(attribute='id') | tojson }}{{ seen }}"
    )
    assert render(template) == "234{'id': 1}[2, 3][0, 1, 2, 3]"


def test_the_limits_grow_with_the_conversation_and_forget_what_is_dropped():
    messages = [{"role": "user", "content": f"{number:>50000}"} for number in range(100)]
    template = (
        "{% set ns = namespace(text='', seen=[]) %}{% for m in messages %}"
        "{% set ns.text = ns.text + m.content %}{% set ns.seen = ns.seen + [m] %}{% endfor %}"
        "{{ ns.text }}"
    )
    assert render(template, messages) == "".join(each["content"] for each in messages)
