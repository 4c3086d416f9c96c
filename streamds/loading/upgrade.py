"""From a state that an earlier release saved to one of this release. No other code knows of earlier states.

States of version 1 come from release 0.1.0. They left out the arguments that were None or that it did not have yet, and
had no revisions. Each table names an argument by its verb and its key, which may lie at any depth.
"""

from collections.abc import Collection
from typing import Any

from streamds.loading.state import STATE_VERSION, State, counterparts, recipe_of
from streamds.recipe.nodes import Node, sources_of

# What a run did whose state lacks the argument. One that is not listed was None.
_FORMER: dict[tuple[str, str], object] = {
    ("batch", "distinct"): [],
    ("batch", "drop"): [],
    ("filter", "with_rng"): False,
    ("flat_map", "with_rng"): False,
    ("holdout", "by"): ["@origin"],
    ("map", "remove_columns"): [],
    ("map", "with_indices"): False,
    ("map", "with_rng"): False,
    ("map_batches", "remove_columns"): [],
    ("map_batches", "with_indices"): False,
    ("mix", "cap"): {},
    ("mix", "ramp"): False,
    ("mix", "schedule"): {},
    ("mix", "schedule_by"): "batches",
    ("open", "rows"): [],
    ("pack", "keep"): [],
    ("pack", "seq_idx"): False,
    ("pack", "shift"): False,
    ("pack", "splits_text"): False,
    ("pack", "task_ids"): False,
    ("tokenize", "offsets"): False,
    ("tokenize", "system"): "system",
    ("tokenize_completions", "seq2seq"): False,
    ("tokenize_completions", "system"): "system",
}

# The state cannot tell these, so they are taken to be as they are now.
_UNRECORDED: set[tuple[str, str]] = {
    ("map", "fn_kwargs"),
    ("map_batches", "fn_kwargs"),
    ("tokenize", "split_special_tokens"),
    ("tokenize", "tool_use"),
    ("tokenize_completions", "split_special_tokens"),
    ("tokenize_completions", "tool_use"),
}

# Their defaults have been corrected. Where one differs, the run goes on under the new value, as after a new revision.
_CORRECTED: set[tuple[str, str]] = {
    ("batch", "side"),
    ("pack", "group_rows"),
    ("pack", "group_tokens"),
    ("pack", "isolate"),
    ("pack", "splits_text"),
    ("pack", "too_long"),
    ("tokenize", "sides"),
    ("tokenize", "truncation"),
    ("tokenize_completions", "seq2seq"),
}

_OUTDATED = -1  # A revision that no stage has.


def upgrade(state: State, node: Node) -> State:
    """A checked state as this release would have saved it. ``node`` is the recipe that is to go on from it."""
    if state["streamds_state"] == STATE_VERSION:
        return state
    lines = recipe_of(node)
    by_verb = {verb: arguments for _, verb, arguments in lines}
    recipe: list[Any] = []
    revisions = []
    for (task, verb, saved), index in zip(state["recipe"], counterparts(state["recipe"], lines), strict=True):
        now = by_verb.get(verb, {}) if index is None else lines[index][2]
        # An expression's options were spelled as pyarrow pickles them, or as a hash of that.
        has_pickle = any(mark in str(saved.get("expression")) for mark in ("{", "#"))
        saved = _filled(verb, saved, now, _UNRECORDED | {("filter", "expression")} if has_pickle else _UNRECORDED)
        corrected = _filled(verb, saved, now, _CORRECTED)
        recipe.append([task, verb, corrected])
        revisions.append(_OUTDATED if corrected != saved else 0)

    data = dict(state["data"])
    for task, source in sources_of(node).items():
        if task in data and data[task][2] == source.reader.former_fingerprint:
            data[task] = (data[task][0], data[task][1], source.reader.fingerprint)
    for carried in (state["carried"], state["ended"]["carried"] if "ended" in state else None):
        if carried:
            carried.setdefault("takes", {})
    return state | {"recipe": recipe, "revisions": revisions, "data": data, "totals": state.get("totals", {})}


def _filled(verb: str, saved: Any, now: Any, replaced: Collection[tuple[str, str]]) -> Any:
    """Saved arguments with all the keys that they have now, and with the present values of those to be ``replaced``."""
    if isinstance(saved, dict) and isinstance(now, dict):
        kept = {key: value for key, value in saved.items() if (verb, key) not in replaced}
        for key, value in now.items():
            former = value if (verb, key) in replaced else kept.get(key, _FORMER.get((verb, key)))
            kept[key] = _filled(verb, former, value, replaced)
        return kept
    if isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        match saved:
            case [str(), str(inner), dict()]:  # A line of the recipe of concat's parts, or of few-shot examples.
                verb = inner
        return [_filled(verb, *pair, replaced) for pair in zip(saved, now, strict=True)]
    return saved
