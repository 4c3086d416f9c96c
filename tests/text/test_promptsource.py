import json
import pickle
from collections import Counter

import pytest

import streamds as sds


@pytest.fixture
def prompted(tmp_path):
    """Applies templates, each a ``jinja`` or a pair of that and ``answer_choices``, from a file of PromptSource's."""

    def apply(rows, *templates):
        lines = ["dataset: made_up", "subset: small", "templates:"]
        for number, template in enumerate(templates):
            jinja, choices = template if isinstance(template, tuple) else (template, None)
            lines += [
                f"  {number}f: !Template",
                f"    answer_choices: {json.dumps(choices)}",
                f"    jinja: {json.dumps(jinja)}",
                "    metadata: !TemplateMetadata\n      metrics:\n      - Accuracy\n      original_task: true",
                f"    name: number {number}\n    reference: ''",
            ]
        (tmp_path / "templates.yaml").write_text("\n".join(lines))
        return sds.from_rows(rows).prompt(**sds.read_templates(tmp_path / "templates.yaml"))

    return apply


ROW = {"text": "a ||| b", "label": 1, "options": ["x", "y|||z"], "votes": [3, 4, 4], "top-line": "T"}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("\n{{ text }}?\n|||\n {{ label }}\n", ("a ||| b?", "1", None)),
        (("{{ answer_choices[-1] }}? ||| {{ answer_choices[label] }}", "No ||| Yes"), ("Yes?", "Yes", ["No", "Yes"])),
        (("Q ||| {{ answer_choices[label] }}", '{{ options | join("|||") }}'), ("Q", "y|||z", ["x", "y|||z"])),
        (("Q ||| {{ answer_choices[label] }}", ["no", "yes"]), ("Q", "yes", ["no", "yes"])),
        ("{{ top_line }} ||| {{ votes | most_frequent | choice }}", ("T", "4", None)),
        ("{% for a, b in zip(options, votes) %}{{ a }}{{ b }}{% endfor %} ||| t", ("x3y|||z4", "t", None)),
        ("{% set _ = votes.append(5) %}{{ votes.pop(0) }} ||| {{ votes | join }}", ("3", "445", None)),
    ],
)
def test_a_template_gives_its_input_target_and_choices(prompted, template, expected):
    (row,) = pickle.loads(pickle.dumps(prompted([ROW], template)))
    assert (row["input"], row["target"], row.get("answer_choices")) == expected
    assert row["votes"] == ROW["votes"]


def test_a_random_choice_is_the_same_in_the_input_and_the_target(prompted):
    template = "{% set n = range(0, 9) | choice %}{{ n }} ||| {{ n }}"
    rows = list(prompted([{"id": n} for n in range(50)], template))
    assert all(row["input"] == row["target"] for row in rows)
    assert len({row["input"] for row in rows}) > 5


def test_a_row_draws_among_the_templates_that_fit_it(prompted):
    templates = [f"{{% if n % 3 {test} %}}{{{{ n }}}} ||| {test}{{% endif %}}" for test in ("== 0", "< 2", "<= 1")]
    with pytest.raises(sds.StreamdsError, match="No template of prompt fits row 1"):
        list(prompted([{"n": 1}, {"n": 2}], *templates))
    stream = prompted([{"n": n} for n in range(600) if n % 3 < 2], *templates)
    rows = list(stream)
    drawn = Counter((row["n"] % 3, row["target"]) for row in rows)
    assert drawn.keys() == {(0, "== 0"), (0, "< 2"), (0, "<= 1"), (1, "< 2"), (1, "<= 1")}
    assert 70 < drawn[1, "< 2"] < 130
    assert [row["target"] for row in stream.select("target")] == [row["target"] for row in rows]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (("Q ||| {{ answer_choices[label] }}", "a ||| b"), "row 0 .*-1 is not a position"),
        (("Q ||| {{ answer_choices[label | int] }}", "a ||| b"), "row 0 .*-1 is not a position"),
        ("{{ label }}", "'number 0' .* needs a 'jinja' with"),
        ("{{ lable }} ||| t", "Did you mean 'label'"),
        ("{{ [] | choice }} ||| t", "nothing to choose from"),
    ],
)
def test_a_bad_template_or_row_is_named(prompted, template, message):
    with pytest.raises(sds.StreamdsError, match=message):
        list(prompted([{"label": -1}], template))
