"""How large a template's values are, and how much an operation would add to them, in characters.

The estimates cover the operations with which one small argument makes a large result. Each takes the operation's
arguments under their own names. Where those are of the wrong type it gives 0, and leaves the error to the operation.
"""

import re
from collections.abc import Callable, Mapping, Sized

_ITEM = 16  # What an item of a list or a dict weighs beyond its own text.
_FREE_BITS = 256
_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?([-+ #\d.*]*)")
_BRACED_FIELD = re.compile(r"\{[^{}:]*(?::((?:[^{}]|\{[^{}]*\})*))?\}")


def size_of(value: object, most: int) -> int:
    """About the length of the value as text. Measuring stops once it is over ``most``."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += _ITEM * len(item)
            if size <= most:
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _whole(value: object) -> int:
    return abs(value) if isinstance(value, int) else 0


def _size(value: object) -> int:
    return len(value) if isinstance(value, str) else size_of(value, 1 << 28)


def _text(value: object) -> int:
    return len(value) if isinstance(value, str | bytes) else 0


def _number(bits: int) -> int:
    """Multiplying takes time that grows faster than the digits, so a long number weighs far more than its text."""
    return 0 if bits <= _FREE_BITS else bits * bits // _FREE_BITS


def _product(left: object, right: object) -> int:
    if isinstance(left, int) and isinstance(right, int):
        return _number(left.bit_length() + right.bit_length())
    times, repeated = (left, right) if isinstance(left, int) else (right, left)
    return max(times, 0) * _size(repeated) if isinstance(times, int) else 0


def _power(base: object, exponent: object) -> int:
    if not (isinstance(base, int) and isinstance(exponent, int)) or abs(base) < 2:
        return 0
    return _number(base.bit_length() * exponent)


def _fields(specs: list[str], values: list[object]) -> int:
    """Each field may hold the largest value, at the widths that it states or takes from a value."""
    widths = sum(int(digits[:20]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec))
    borrowed = sum(spec.count("*") + spec.count("{") for spec in specs)
    numbers = [int(each[:20]) if isinstance(each, str) and each.isdecimal() else _whole(each) for each in values]
    repeats = max(len(specs) - len(values), 0)
    return widths + borrowed * max(numbers, default=0) + (repeats and repeats * max(map(_size, values), default=0))


def _percent(form: object, values: object) -> int:
    if not isinstance(form, str | bytes):
        return 0
    given = values.values() if isinstance(values, Mapping) else values if isinstance(values, tuple) else [values]
    return _fields(_PERCENT_FIELD.findall(str(form)), list(given))


def _format(form: str, /, *args: object, **kwargs: object) -> int:
    values = [*args, *kwargs.values()]
    inner = [item for each in values if isinstance(each, dict) for item in each.values()]
    return _fields(_BRACED_FIELD.findall(form), values + inner)


def _padding(value: object = None, width: object = 0, *_: object, **__: object) -> int:
    return _whole(width)


def _replace(s: object, old: object = "", new: object = "", *_: object, **__: object) -> int:
    growth = _size(new) - _text(old)
    if growth <= 0:
        return 0
    return growth * (s.count(old) if isinstance(s, str) and isinstance(old, str) else _size(s) + 1)


def _join(value: object, d: object = "", *_: object, **__: object) -> int:
    return _size(d) * len(value) if isinstance(value, Sized) else 0


def _indent(s: object, width: object = 4, *_: object, **__: object) -> int:
    return (_whole(width) + _text(width)) * (len(s.splitlines()) + 1 if isinstance(s, str) else 1)


def _wordwrap(
    s: object, width: object = 79, break_long_words: object = True, wrapstring: object = None, *_: object, **__: object
) -> int:
    return _text(s) * _text(wrapstring)


def _batch(value: object, linecount: object = 0, fill_with: object = None) -> int:
    return 0 if fill_with is None else _whole(linecount) * (_ITEM + _size(fill_with))


def _slice(value: object, slices: object = 0, fill_with: object = None) -> int:
    return _whole(slices) * (_ITEM + _size(fill_with))


def _json(
    value: object, ensure_ascii: object = False, indent: object = None, separators: object = None, **_: object
) -> int:
    each = _whole(indent) + _text(indent) + _size(separators)
    return each * (_size(value) // _ITEM + 1) if each > 4 * _ITEM else 0


def _translate(text: str, table: object = None, *_: object, **__: object) -> int:
    values = table.values() if isinstance(table, dict) else table if isinstance(table, list | tuple) else ()
    return len(text) * max(map(_text, values), default=0)


OPERATORS: dict[str, Callable[[object, object], int]] = {"*": _product, "**": _power, "%": _percent}
FILTERS: dict[str, Callable[..., int]] = {
    "batch": _batch,
    "center": _padding,
    "format": lambda value, /, *args, **kwargs: _percent(value, kwargs or args),
    "indent": _indent,
    "join": _join,
    "replace": _replace,
    "round": lambda value, precision=0, method=None: _power(10, _whole(precision)),
    "slice": _slice,
    "tojson": _json,
    "wordwrap": _wordwrap,
}
METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padding),
    "expandtabs": lambda text, tabsize=8: _whole(tabsize) * str(text).count("\t" if isinstance(text, str) else r"\t"),
    "format": _format,
    "format_map": _format,
    "join": lambda separator, items=(): _join(items, separator),
    "replace": _replace,
    "to_bytes": lambda number, length=1, *_, **__: _whole(length),
    "translate": _translate,
}
