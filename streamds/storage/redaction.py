"""Keeping credentials out of anything that is printed."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# Elsewhere "name@" is no secret (an Azure container, a Hub revision), and a bare "?" is a wildcard.
_LOGIN = re.compile(r"((?:https?|ftps?)://)[^/\s]+@|(://)[^/\s:]*:[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"""(https?://[^\s?]*\?)[^\s'"]+|(://[^\n?]*\?)[^\s'"=]*=[^\s'"]*""", re.IGNORECASE)
SECRET_NAME = re.compile(r"key|secret|token|passw|credential|auth|cookie|sig|connection_string|headers", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Blanking shorter values, such as token="anon", would garble ordinary words.


def redact(text: str) -> str:
    """``text`` without the logins and query strings of its URLs.

    >>> redact("https://me:pass@example.com/data?signature=abc")
    'https://***@example.com/data?***'
    """
    text = _LOGIN.sub(lambda match: f"{match[1] or match[2]}***@", text)
    return _QUERY.sub(lambda match: f"{match[1] or match[2]}***", text)


def url_secrets(url: str) -> list[str]:
    """What ``redact`` hides of a URL."""
    return [match[0][len(match[1] or match[2]) :] for match in (*_LOGIN.finditer(url), *_QUERY.finditer(url))]


def scrub(text: str, url: str, storage_options: Mapping[str, object]) -> str:
    """Like ``redact``, for a message of someone else's, which may quote a credential outside any URL."""
    found = list(_secrets(storage_options, False))
    for hidden in url_secrets(url):
        for part in (hidden, *re.split(r"[:@&=]", hidden)):
            found += [part, unquote(part)]
    text = redact(text)
    for secret in sorted(found, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _secrets(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str):
        yield value
        # The parts of "Bearer x" and of "AccountName=a;AccountKey=k".
        yield from (part.partition("=")[2].rstrip("=") or part for part in re.split(r"[;&\s]", value))
