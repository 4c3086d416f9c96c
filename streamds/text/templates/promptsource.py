"""PromptSource's templates, as its YAML files publish them.

One such template writes an input, then ``|||``, then a target. A second one may list ``answer_choices``, which ``|||``
also divides. ``read_templates`` gives ``prompt`` both for each field, behind a comment that names the field::

    {# PromptSource target #}{{ text }} Good? ||| {{ answer_choices[label] }}{# answer_choices #}no ||| yes
"""

import re
from collections.abc import Collection, Mapping, Sequence

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from streamds.errors import StreamdsError
from streamds.text.marks import BAR, END_OF_CHOICES
from streamds.text.templates.jinja import LIST_CHANGES, Template

_FIELDS = ("input", "target", "answer_choices")
_HEADER = re.compile(rf"{{# PromptSource ({'|'.join(_FIELDS)}) #}}")
_CHOICES = "{# answer_choices #}"


def is_collection(content: object) -> bool:
    """Whether a file's contents are those of a PromptSource file."""
    templates = content.get("templates") if isinstance(content, dict) else None
    return isinstance(templates, dict) and all(isinstance(each, dict) for each in templates.values())


def fields_of(templates: Mapping[str, Mapping[str, object]], where: str) -> dict[str, str | list[str]]:
    """The fields for ``prompt``, with a variant for each of a file's templates."""
    sources = []
    for key, template in templates.items():
        jinja = template.get("jinja")
        if not isinstance(jinja, str) or "|||" not in jinja:
            raise StreamdsError(
                f"The template {template.get('name', key)!r} in {where} needs a 'jinja' with ||| between its input "
                "and its target."
            )
        # Early files list fixed choices, and have another key for choices that are a template.
        choices = template.get("answer_choices_key") or template.get("answer_choices")
        choices = "|||".join(map(str, choices)) if isinstance(choices, list) else choices
        sources.append(f"{jinja}{_CHOICES}{choices}" if choices else jinja)
    if not sources:
        raise StreamdsError(f"{where} has no templates.")
    fields = _FIELDS if any(_CHOICES in source for source in sources) else _FIELDS[:2]
    return {field: [f"{{# PromptSource {field} #}}{source}" for source in sources] for field in fields}


def make_template(source: str, columns: Collection[str], label_names: Mapping[str, Sequence[str]]) -> Template:
    return (PromptSourceTemplate if _HEADER.match(source) else Template)(source, columns, label_names)


class PromptSourceTemplate(Template):
    """One field of a template. Each field renders all of it, so all make the same random choices."""

    has_one_text = False

    def _parse(self, source: str) -> nodes.Template:
        _, self._field, rest = _HEADER.split(source, maxsplit=1)
        body, _, choices = rest.replace("|||", BAR).partition(_CHOICES)
        before = "{% set answer_choices = none %}"
        if choices:
            before = (
                f"{{% set answer_choices %}}{choices}{{% endset %}}"
                f"{{% set answer_choices = answer_choices.split('{BAR}') | map('trim') | list %}}"
                f"{{{{ answer_choices | join('{BAR}') }}}}"
            )
        tree = super()._parse(before + END_OF_CHOICES + body)
        texts = (part for node in tree.body if isinstance(node, nodes.Output) for part in node.nodes)
        self.fits_every_row = any(isinstance(part, nodes.TemplateData) and BAR in part.data for part in texts)
        _PromptSourceRewriter().generic_visit(tree)
        return tree

    def _column_of(self, name: str) -> str:
        """PromptSource spells the hyphens of a column's name as underscores."""
        spelled = (column for column in self._columns if column.replace("-", "_") == name)
        return name if name in self._columns else next(spelled, name)

    def fits(self, row: Mapping[str, object], key: int) -> bool:
        """A template passes over a row by writing no ``|||`` for it."""
        return BAR in self.text(row, key).partition(END_OF_CHOICES)[2]

    def render(self, row: Mapping[str, object], key: int = 0) -> str | list[str] | None:
        choices, _, text = self.text(row, key).partition(END_OF_CHOICES)
        if self._field == "answer_choices":
            return choices.split(BAR) if choices else None
        return text.split(BAR)[_FIELDS.index(self._field)].strip() if BAR in text else ""


class _PromptSourceRewriter(NodeTransformer):
    """Checks ``answer_choices[label]`` as a written-out list is checked, and lets a template change its lists."""

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.Getitem(arg=nodes.Slice() | nodes.Neg(node=nodes.Const())):
                pass  # The template itself counts from the end.
            case nodes.Getitem(node=nodes.Name(name="answer_choices")):
                return nodes.Filter(node.arg, "choose", [node.node], [], None, None, lineno=node.lineno)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(method := node.node, nodes.Getattr) and method.attr in LIST_CHANGES:
            arguments = [nodes.Const(method.attr), *node.args]
            return nodes.Filter(method.node, "_change", arguments, node.kwargs, None, None).set_lineno(node.lineno)
        return node
