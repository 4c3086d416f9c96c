"""A page of headings, tables and plots, drawn for a terminal or as HTML.

Blocks hold plain text, and only their ``text`` and ``html`` methods escape it, so no caller can forget to.
"""

import html
import io
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamds import display
from streamds.display import safe
from streamds.errors import StreamdsError
from streamds.stages.media import files

Field = tuple[str, str | list[str]]  # A name, and a text or tokens.

INDENT = "  "
_BAR_CELLS = 24
_MOST_LINES = 4  # About, of one value at a terminal.
_MOST_CHARACTERS = 1200  # Of one value in HTML.
_THUMBNAIL, _MOST_THUMBNAILS = (160, 160), 8

# Colours follow the text's, so that a notebook's dark theme needs no second set.
_STYLE = """
.sds{font:14px/1.45 system-ui,sans-serif;max-width:1040px;--ink:#3b7dd8;--faint:rgba(128,128,128,.16)}
.sds h2{font-size:20px;margin:0 0 6px}.sds p{margin:6px 0;overflow-wrap:anywhere}
.sds h3{font-size:15px;margin:0 0 8px;overflow-wrap:anywhere}
.sds h4{font-size:13px;margin:10px 0 0;overflow-wrap:anywhere}
.sds main{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(440px,100%),1fr));gap:14px;margin-top:12px}
.sds main.wide{grid-template-columns:minmax(0,1fr)}
.sds section{border:1px solid var(--faint);border-radius:8px;padding:12px 16px;overflow-x:auto}
.sds table{border-collapse:collapse;margin:6px 0;font-size:inherit;table-layout:auto}
.sds tr{background:none!important}
.sds td,.sds th{padding:2px 16px 2px 0;text-align:left!important;vertical-align:top;border:0}
.sds th{white-space:pre;font-weight:500;opacity:.7}
.sds td{white-space:pre-wrap;overflow-wrap:break-word;unicode-bidi:isolate}
.sds .n{text-align:right!important;font-variant-numeric:tabular-nums;white-space:nowrap}
.sds .v{overflow-wrap:anywhere}.sds .bar{width:160px}.sds .bar div{height:11px;margin-top:5px;background:var(--ink)}
.sds .t{font:12.5px/1.9 ui-monospace,monospace}
.sds .t span{padding:1px 2px;border-radius:3px;background:var(--faint);unicode-bidi:isolate}
.sds img{margin:6px 8px 0 0;vertical-align:top}
.sds .trained span{background:rgba(46,160,67,.28)}
.sds .cut span{background:rgba(229,83,75,.2);text-decoration:line-through}
.sds svg{width:100%;max-width:640px;display:block}.sds svg rect{fill:var(--ink)}.sds svg rect.cut{fill:#e5534b}
.sds svg text{font-size:11px;fill:currentColor;opacity:.7}.sds svg line{stroke:currentColor;opacity:.4}
"""


def escaped(text: object) -> str:
    return html.escape(safe(text))


def chart(description: str, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 470 132" role="img" aria-label="{escaped(description)}">{"".join(shapes)}</svg>'


class PageBlock:
    """A part of a page, which can draw itself as HTML and, unless it is a picture, for a terminal."""

    def text(self, indent: str) -> str:
        return ""

    def html(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Note(PageBlock):
    """A paragraph."""

    words: str

    def text(self, indent: str) -> str:
        return display.paragraphs(safe(self.words), indent=indent)

    def html(self) -> str:
        return f"<p>{escaped(self.words)}</p>"


@dataclass(frozen=True)
class Table(PageBlock):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    numeric: Sequence[int] = ()  # The columns that are set to the right.
    bars: Sequence[float] = ()  # For each row, from 0 to 1.

    def text(self, indent: str) -> str:
        if not self.bars:
            return display.table(self.header, self.rows, self.numeric, indent)
        rows = [[*row, _bar(share)] for row, share in zip(self.rows, self.bars, strict=True)]
        return display.table([*self.header, ""], rows, self.numeric, indent)

    def html(self) -> str:
        def cells(tag: str, row: Sequence[object]) -> str:
            kinds = (" class=n" if place in self.numeric else "" for place in range(len(row)))
            return "".join(f"<{tag}{kind}>{escaped(cell)}</{tag}>" for kind, cell in zip(kinds, row, strict=True))

        bars = [f'<td class=bar><div style="width:{share:.1%}"></div></td>' for share in self.bars]
        rows = zip(self.rows, bars or [""] * len(self.rows), strict=True)
        body = "".join(f"<tr>{cells('td', row)}{drawn}</tr>" for row, drawn in rows)
        return f"<table><tr>{cells('th', self.header)}</tr>{body}</table>"


def _bar(share: float) -> str:
    whole, eighths = divmod(max(round(share * _BAR_CELLS * 8), share > 0), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


@dataclass(frozen=True)
class Fields(PageBlock):
    """Names, each with a text that may be long or with tokens. For tokens the name also sets the colour."""

    pairs: Sequence[Field]
    full: bool = True
    title: str = ""

    def text(self, indent: str) -> str:
        most = _MOST_LINES * display.screen_width()
        rows = [(name, " ".join(v) if isinstance(v, list) else self._shortened(v, most)) for name, v in self.pairs]
        drawn = display.table((), rows, indent=indent + (INDENT if self.title else ""), wraps=True)
        return "\n".join(filter(None, [Note(self.title).text(indent), drawn]))

    def _shortened(self, text: str, most: int) -> str:
        return text if self.full or len(text) <= most else f"{text[:most]}... ({len(text):,} characters)"

    def html(self) -> str:
        rows = []
        for name, value in self.pairs:
            if isinstance(value, list):
                kind = "t " + (name if name in ("trained", "cut") else "")
                cell = " ".join(f"<span>{escaped(token)}</span>" for token in value)
            else:
                kind, cell = "", "<br>".join(map(escaped, self._shortened(value, _MOST_CHARACTERS).split("\n")))
            rows.append(f'<tr><th>{escaped(name)}</th><td class="v {kind}">{cell}</td></tr>')
        heading = f"<h4>{escaped(self.title)}</h4>" if self.title else ""
        return f"{heading}<table>{''.join(rows)}</table>"


@dataclass(frozen=True)
class Pictures(PageBlock):
    """Thumbnails of the images among a row's values, decoded or not."""

    values: Mapping[str, Any]

    def html(self) -> str:
        drawn = ""
        for name, value in self.values.items():
            for each in value[:_MOST_THUMBNAILS] if isinstance(value, list) else [value]:
                with suppress(StreamdsError, *files.FAULTS):  # Pillow is absent, or the image is damaged.
                    image: Any = files.open_image(data) if (data := files.encoded_bytes(each)) else each
                    if hasattr(image, "getpixel"):
                        small, png = image.convert("RGBA"), io.BytesIO()
                        small.thumbnail(_THUMBNAIL)
                        small.save(png, "PNG")
                        source = f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
                        drawn += f'<img title="{escaped(name)}" alt="{escaped(name)}" src="{source}">'
        return drawn


@dataclass(frozen=True)
class ShareChart(PageBlock):
    """Each task's share over the steps of a run, as bands that lie on one another."""

    title: str
    steps: Sequence[int]
    shares: Mapping[str, Sequence[float]]

    def html(self) -> str:
        xs = [42 + 414 * step / max(self.steps[-1], 1) for step in self.steps]
        shapes, legend, below = [], [], [0.0] * len(xs)
        for number, (name, shares) in enumerate(self.shares.items()):
            above = [low + share for low, share in zip(below, shares, strict=True)]
            corners = zip([*xs, *xs[::-1]], [*above, *below[::-1]], strict=True)
            points = " ".join(f"{x:.1f},{112 - 100 * height:.1f}" for x, height in corners)
            colour, below = f"hsl({(215 + 137 * number) % 360} 55% 55%)", above
            label = escaped(f"{name}: {shares[0]:.1%} to {shares[-1]:.1%}")
            shapes.append(f'<polygon points="{points}" fill="{colour}"><title>{label}</title></polygon>')
            legend.append(f'<span style="color:{colour}">■</span>&nbsp;{escaped(name)}')
        ticks = [(38, 16, "100%"), (38, 112, "0%"), (72, 127, "step 0"), (456, 127, f"{self.steps[-1]:,}")]
        shapes += [f'<text x="{x}" y="{y}" text-anchor="end">{words}</text>' for x, y, words in ticks]
        return f"<h4>{escaped(self.title)}</h4>{chart(self.title, shapes)}<p>{' '.join(legend)}</p>"


@dataclass(frozen=True)
class PageSection(PageBlock):
    title: str
    blocks: Sequence[PageBlock]

    def text(self, indent: str) -> str:
        drawn = (block.text(indent + INDENT) for block in self.blocks)
        lines = ["", Note(self.title).text(indent), *filter(None, drawn)]
        return "\n".join(lines).rstrip("\n")

    def html(self) -> str:
        return f"<section><h3>{escaped(self.title)}</h3>{''.join(block.html() for block in self.blocks)}</section>"


class Page:
    """Prints as text, and shows as HTML in a notebook. A subclass may make its content only when it is shown."""

    _side_by_side = False  # Whether sections may share a line in HTML.

    def __init__(self, title: str, blocks: Sequence[PageBlock]) -> None:
        self._given = title, blocks

    def _content(self) -> tuple[str, Iterable[PageBlock]]:
        return self._given

    def __repr__(self) -> str:
        title, blocks = self._content()
        drawn = (block.text("" if isinstance(block, PageSection) else INDENT) for block in blocks)
        return "\n".join([Note(title).text(""), *drawn])

    def _repr_html_(self) -> str:
        title, content = self._content()
        blocks = list(content)
        head = "".join(block.html() for block in blocks if not isinstance(block, PageSection))
        sections = "".join(block.html() for block in blocks if isinstance(block, PageSection))
        body = f"<main{'' if self._side_by_side else ' class=wide'}>{sections}</main>" if sections else ""
        # These two classes keep a notebook from reading dollar signs in the data as mathematics.
        classes = "sds tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}"><style>{_STYLE}</style><h2>{escaped(title)}</h2>{head}{body}</div>'

    def to_html(self) -> str:
        """One page that needs no other file and runs no script: ``Path("a.html").write_text(it.to_html())``."""
        page = (
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
            f'<meta name="color-scheme" content="light dark"><title>{escaped(self._content()[0])}</title>'
            f'<body style="max-width:1040px;margin:24px auto;padding:0 16px">{self._repr_html_()}</body></html>\n'
        )
        return page.encode("ascii", "xmlcharrefreplace").decode()  # Whatever encoding it is then written in.
