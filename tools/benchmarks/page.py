"""Puts results between the markers of docs/benchmarks.md and the README, and draws the headline chart."""

import re
import textwrap
from html import escape

from .harness import ROOT
from .report import Report, figure, ratio, table
from .sides import GIGATOKEN, MAPPED, PRETOKENIZED, STREAMING, TOKIE
from .suites import SUITES

README, PAGE, CHART = ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
HEADLINES = {"sst2": "rows/s", "novels": "tokens/s", "multilingual": "rows/s", "rows": "rows/s"}
_STEADY = (
    "**The steady state**, with all defaults, beside a bare loop of zstd, `gigatoken` and tensors that shuffles and\n"
    "checks nothing:"
)
_SHORT = "**Short epochs from cold**, beside other libraries:"
_CAPTION = "Each side's speed on the headline workloads"
# Each column of the README's table: the sides whose fastest it compares with, and what they are.
_RIVALS = {
    "Streaming libraries": (
        list(STREAMING),
        "the fastest of Hugging Face `datasets`, LitData, Mosaic Streaming, WebDataset, Zephon and Grain, each "
        "reading the raw rows and, where the workload tokenizes, calling transformers' tokenizer",
    ),
    "LitData + fast engine": (
        [TOKIE, GIGATOKEN],
        "LitData with that tokenizer replaced by `tokie` or `gigatoken`, two faster tokenizer libraries",
    ),
    "Pre-tokenized Arrow": ([PRETOKENIZED], "a Hugging Face dataset, tokenized beforehand, in a `DataLoader`"),
    "Mapped tokens": ([MAPPED], "one memory-mapped file of token ids, as pretraining code reads them"),
}
_SECTION = re.compile(r"<!-- results: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_HEADLINE = re.compile(r"<!-- headline -->(.*?<!-- /headline -->)?", re.DOTALL)


def write(reports: dict[str, Report]) -> None:
    """Only the page's markers are filled. What it says of a suite that has no kept result stays as it is."""
    page = PAGE.read_text()
    sections = {name: report.markdown() for name, report in reports.items()}
    losses = {name: report.losses for name, report in reports.items()}
    races = {name: report.races for name, report in reports.items() if name not in HEADLINES}
    sections["losses"] = _updated(page, "losses", ["Workload", "Faster than streamds"], losses)
    sections["races"] = _updated(page, "races", ["Workload", "streamds", "Fastest other side", "Over it"], races)
    if HEADLINES.keys() <= reports.keys():
        sections["machine"] = _machines(reports)
        CHART.write_text(_chart(reports))
        README.write_text(_HEADLINE.sub(lambda _: _readme(reports), README.read_text()))

    def fill(match: re.Match) -> str:
        name = match[1]
        return f"<!-- results: {name} -->\n\n{sections[name]}\n\n<!-- end -->" if name in sections else match[0]

    PAGE.write_text(_SECTION.sub(fill, page))
    print(f"Wrote the results of {len(reports)} suites to {PAGE}")


def _readme(reports: dict[str, Report]) -> str:
    method = (
        "Each of these is the median speed of one shuffled epoch from a local disk, with no model behind the loader. "
        f"{_machines({name: reports[name] for name in HEADLINES})} Imports and loading the tokenizer are not counted, "
        "and nothing ran on a GPU. Slow peers are stopped about a second after their first batch, and the rest of "
        "their epoch is reckoned at that rate. A ratio is streamds' speed over the other side's."
    )
    rivals = [_wrapped(f"- **{column}**: {meaning}.", "  ") for column, (_, meaning) in _RIVALS.items()]
    blocks = [
        "<!-- headline -->",
        *([_STEADY, reports["steady"].blocks[0], _SHORT] if "steady" in reports else []),
        _headlines(reports),
        _wrapped(method),
        "\n".join(rivals),
        f"![{_CAPTION}](docs/{CHART.name})",
        f"[Benchmarks](docs/{PAGE.name}) has the method, other workloads, and where streamds loses.",
        "<!-- /headline -->",
    ]
    return "\n\n".join(blocks)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def _headlines(reports: dict[str, Report]) -> str:
    rows = []
    for name, unit in HEADLINES.items():
        rates = reports[name].figures
        fastest = [max(rates.get(side, 0) for side in sides) for sides, _ in _RIVALS.values()]
        ratios = [ratio(rates["streamds"] / rate) if rate else "" for rate in fastest]
        rows.append([reports[name].title, f"{figure(rates['streamds'])} {unit}", *ratios])
    return table(["Workload", "streamds", *_RIVALS], rows)


def _updated(page: str, section: str, header: list[str], fresh: dict[str, list[list[str]]]) -> str:
    """A section's table of several suites, with the ``fresh`` rows of some and the page's own rows of the others."""
    text = next(match[0] for match in _SECTION.finditer(page) if match[1] == section)
    rows = []
    for name in SUITES:
        lines = re.findall(rf"^\| `{name}` +\|(.*)\|$", text, re.MULTILINE)
        shown = [[cell.strip() for cell in line.split("|")] for line in lines]
        rows += [[f"`{name}`", *row] for row in fresh.get(name, shown)]
    return table(["Suite", *header], rows)


def _machines(reports: dict[str, Report]) -> str:
    return f"Measured on {'; and on '.join(sorted({report.machine for report in reports.values()}))}."


def _chart(reports: dict[str, Report]) -> str:
    width, left, longest, step = 760, 205, 420, 20
    marks, y = [], 8
    for name, unit in HEADLINES.items():
        report = reports[name]
        y += 24
        marks.append(f'<text x="16" y="{y}" font-size="14" font-weight="600">{escape(report.title)} ({unit})</text>')
        y += 10
        full = max(rate for side, rate in report.figures.items() if side != MAPPED)  # Or all other bars would vanish.
        for side, rate in sorted(report.figures.items(), key=lambda entry: -entry[1]):
            bar, label = max(1.0, longest * min(1.0, rate / full)), figure(rate) + " (bar cut short)" * (rate > full)
            colour, weight = ("#0b6bcb", 600) if side == "streamds" else ("#a3adb8", 400)
            marks += [
                f'<text x="{left - 8}" y="{y + 12}" text-anchor="end" font-weight="{weight}">{escape(side)}</text>',
                f'<rect x="{left}" y="{y}" width="{bar:.1f}" height="15" rx="2" fill="{colour}"/>',
                f'<text x="{left + bar + 6:.1f}" y="{y + 12}" font-weight="{weight}">{label}</text>',
            ]
            y += step
        y += 6
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {y + 8}" width="{width}" role="img" '
            'font-family="Helvetica, Arial, sans-serif" font-size="12.5" fill="#1f2328">',
            "<title>One shuffled epoch: streamds beside its peers</title>",
            '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
            *marks,
            "</svg>\n",
        ]
    )
