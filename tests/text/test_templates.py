import pickle

import jinja2
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from streamds.errors import StreamdsError
from streamds.text.templates.arrow import render_columns
from streamds.text.templates.files import read_templates
from streamds.text.templates.jinja import Template

SIMPLE = [
    "",
    "constant\n",
    "{{ text }}",
    "Q: {{ text }}\r\nA: {{ number }}{# why #} {{ '}}' }}\n",
    "{{- text -}}  {% raw %}{{ text }}{% endraw %}",
    "{{ pair.en }}|{{ pair['fr'] }}|{{ words[0] }}|{{ words.1 }}",
    "{{ ['no', 'yes'][label] }} {{ ('n', 'y')[flag] }}",
    "{{ text | trim }}{{ text ~ '-' ~ number }}",
    "{{ 'yes' if label else text }}{{ 'a' if not flag else 'b' }}{{ 'a' if number else 'b' }}",
    "{% if text %}<{{ text }}>{% elif label == 1 %}one{% elif pair.en != '' %}{% else %}none{% endif %}.",
]
TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\x1f\x85\u200b\u3000{}%"), max_size=6)
ROWS = st.fixed_dictionaries(
    {
        "text": TEXTS,
        "number": st.integers(-(2**63), 2**63 - 1),
        "label": st.integers(0, 1),
        "flag": st.booleans(),
        "pair": st.fixed_dictionaries({"en": TEXTS, "fr": TEXTS}),
        "words": st.lists(TEXTS, min_size=2, max_size=3),
    }
)
JINJA = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
COMPILED = [(Template(source), JINJA.from_string(source)) for source in SIMPLE]


def columns_of(rows):
    return {name: pa.array([row[name] for row in rows]) for name in rows[0]}


@given(st.lists(ROWS, min_size=2, max_size=4))
def test_simple_templates_run_in_arrow_and_equal_sandboxed_jinja(rows):
    sliced = {name: column[1:] for name, column in columns_of(rows).items()}
    for template, reference in COMPILED:
        expected = [reference.render(row) for row in rows[1:]]
        assert render_columns(template, sliced, len(expected)).to_pylist() == expected
        assert [template.render(row) for row in rows[1:]] == expected


@pytest.mark.parametrize(("value", "text"), [(1.0, "1.0"), (1e21, "1e+21"), (True, "True"), (["a"], "['a']")])
def test_values_that_arrow_would_spell_otherwise_are_left_to_jinja(value, text):
    template = Template("{{ value }}")
    assert render_columns(template, {"value": pa.array([value])}, 1) is None
    assert template.render({"value": value}) == text


@pytest.mark.parametrize(
    "source", ["{{ x }}", "{{ x | upper }}", "{{ x ~ '' }}", "{{ '%s' % x }}", "{{ [x] | join }}", "{{ r.x }}"]
)
def test_null_is_never_spelled_none(source):
    with pytest.raises(jinja2.UndefinedError, match="x' is null"):
        Template(source).render({"x": None, "r": {"x": None}})


def test_null_and_missing_values_can_be_tested_and_replaced():
    template = Template("{{ x | default('-') }}{{ y | default('+') }}{% if x is none and not x %}!{% endif %}")
    assert template.render({"x": None}) == "-+!"


def test_a_field_wins_over_a_method_of_the_same_name():
    assert Template("{{ r.items }} {{ row['a b'] }}").render({"r": {"items": 3}, "a b": "c"}) == "3 c"


def test_json_is_not_escaped_for_html():
    assert Template("{{ x | tojson }}").render({"x": {"a": "<é>", "b": None}}) == '{"a": "<é>", "b": null}'


def test_templates_are_sandboxed():
    with pytest.raises(jinja2.exceptions.SecurityError):
        Template("{{ x.__class__ }}").render({"x": "a"})
    with pytest.raises(jinja2.exceptions.SecurityError):
        Template("{{ x.append(1) }}").render({"x": []})


def test_a_template_keeps_its_label_names_through_pickle():
    template = Template("{{ label | label_name }}", ["label"], {"label": ("bad", "good")})
    assert pickle.loads(pickle.dumps(template)).render({"label": 1}) == "good"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.toml", '[[templates]]\ninput = "a"\ntarget = "b"\n[[templates]]\ninput = "c"\ntarget = "d"\n'),
        ("t.yaml", "- {input: a, target: b}\n- {input: c, target: d}\n"),
        ("t.json", '{"input": ["a", "c"], "target": ["b", "d"]}'),
    ],
)
def test_templates_are_read_from_files(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_templates(tmp_path / name) == {"input": ["a", "c"], "target": ["b", "d"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.toml", "input = ", "not valid TOML"),
        ("t.yaml", "- {input: a}\n- {target: d}\n", "Template 2 in .* has the fields"),
        ("t.yaml", "target: yes", "Put each template in quotes"),
        ("t.txt", "a", "reads .toml"),
        ("t.json", None, "Cannot read the template file"),
    ],
)
def test_a_bad_template_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(StreamdsError, match=message) as caught:
        read_templates(tmp_path / name)
    assert name in str(caught.value)
