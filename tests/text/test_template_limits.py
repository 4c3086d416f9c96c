import datetime as dt
import tracemalloc

import jinja2
import pytest

import streamds as sds
from streamds.text.chat.jinja import ChatJinja
from streamds.text.templates.jinja import Template
from streamds.text.templates.limits import OverLimit

BIG = "{% set big = 'x' * 10 ** 6 %}"


def doubling(start, step):
    return f"{{% set ns = namespace(a={start}) %}}{{% for _ in range(80) %}}{{% set ns.a = {step} %}}{{% endfor %}}"


RUNAWAYS = [
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'x' * 10 ** 11 }}",
    "{{ (10 ** 11 * [0]) | length }}",
    BIG + "{{ [big] * 10 ** 5 }}",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% set s = 'x' * 10 ** 5 %}{% for a in s %}{% for b in s %}{% break %}{% endfor %}{% endfor %}",
    BIG + "{% for n in range(99999) %}{{ big ~ n }}{% endfor %}",
    BIG + "{% set all %}{% for n in range(99999) %}{{ big }}{% endfor %}{% endset %}",
    doubling("3", "ns.a * ns.a"),
    "{% macro grow(a) %}{{ a }}{{ grow(a * 2) }}{% endmacro %}{{ grow('x') }}",
    "{% macro fork(n) %}{% if n %}{{ fork(n - 1) }}{{ fork(n - 1) }}{% endif %}{% endmacro %}{{ fork(60) }}",
]


def as_prompt(source):
    return Template(source).render({})


def as_chat(source):
    return ChatJinja(source, {}, dt.datetime(2025, 1, 1)).render([]).text


@pytest.mark.parametrize("source", RUNAWAYS)
@pytest.mark.parametrize("render", [as_prompt, as_chat])
def test_a_template_without_bound_is_refused(render, source, monkeypatch):
    monkeypatch.setattr("streamds.text.templates.limits._Budget.steps", 150_000)  # Only to save time.
    tracemalloc.start()
    try:
        with pytest.raises(OverLimit, match="more than the limit"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 300 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{{ 2 ** 70 }} {{ '-' * 40 }} {{ 7 % 4 }} {{ '%5.2f|%s' % (1.5, 'a') }} {{ '{:>6}|{}'.format('a', 2) }}",
        "{{ range(5) | map('string') | join(', ') | replace(',', ' ,') | indent(2, true) | center(30) | upper }}",
        "{{ '-'.join(range(3) | map('string')) }} {{ range(5) | batch(2, 0) | list }} {{ 2.55 | round(1, 'ceil') }}",
        "{% for a, b in {'k': 1}.items() %}{{ a }}{{ b }}{{ loop.length }}{% else %}none{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}<{{ loop(x) if x is iterable else x }}>{% endfor %}",
        "{% macro m(a, b=[1] + [2]) %}{{ a }}{{ b }}{{ caller() }}{% endmacro %}{% call m('a' ~ 1) %}c{% endcall %}",
        "{% filter upper | trim | lower | title %} a b {% endfilter %}{% set a, b = 1 + 1, 'x' %}{{ a }}{{ b }}",
        "{{ 'abcdef'['a' | upper | lower | length:] }}{% with a = [1, 2] %}{{ a }}{% endwith %}",
    ],
)
def test_the_limits_change_no_text(source):
    assert as_prompt(source) == as_chat(source) == jinja2.Template(source).render()


def test_the_limits_grow_with_the_row():
    text = "word " * 8_000_000
    assert Template("{% set twice = text ~ text %}{{ twice }}").render({"text": text}) == text * 2


def test_the_refusal_names_the_template_and_the_row():
    with pytest.raises(sds.StreamdsError, match=r"9 \*\* n.* row 1.*limit of 32,000,000 characters"):
        list(sds.from_rows([{"n": 2}, {"n": 9**9}]).prompt(text="{{ 9 ** n }}"))
