"""Puts results between the markers of docs/benchmarks.md and the README, and draws the headline chart."""

import re
from html import escape

from .harness import ROOT
from .report import Report, figure, table

README, PAGE, CHART = ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
HEADLINES = {"sst2": "rows/s", "novels": "tokens/s", "rows": "rows/s"}
_CAPTION = "Each side's speed on the three headline workloads"
_SECTION = re.compile(r"<!-- results: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_HEADLINE = re.compile(r"<!-- headline -->(.*?<!-- /headline -->)?", re.DOTALL)


def write(reports: dict[str, Report]) -> None:
    """A section whose suite has no kept result stays as it is."""
    sections = {name: report.markdown() for name, report in reports.items()}
    if HEADLINES.keys() <= reports.keys():
        sections["headlines"] = f"{_headlines(reports)}\n\n![{_CAPTION}]({CHART.name})"
        sections |= {"missed": _missed(reports), "machine": _machines(reports)}
        CHART.write_text(_chart(reports))
        README.write_text(_HEADLINE.sub(lambda _: _readme(reports), README.read_text()))

    def fill(match: re.Match) -> str:
        name = match[1]
        return f"<!-- results: {name} -->\n\n{sections[name]}\n\n<!-- end -->" if name in sections else match[0]

    PAGE.write_text(_SECTION.sub(fill, PAGE.read_text()))
    print(f"Wrote the results of {len(reports)} suites to {PAGE}")


def _readme(reports: dict[str, Report]) -> str:
    return (
        f"<!-- headline -->\n\n{_headlines(reports)}\n\n"
        f"![{_CAPTION}](docs/{CHART.name})\n\n"
        f"One shuffled epoch. {_machines(reports)} [Benchmarks](docs/{PAGE.name}) has the method, all other "
        "workloads, and where streamds loses.\n\n<!-- /headline -->"
    )


def _headlines(reports: dict[str, Report]) -> str:
    ratios = ["Over the best streaming peer", "Over Hugging Face, pre-tokenized", "Over LitData + tokie"]
    rows = []
    for name, unit in HEADLINES.items():
        report = reports[name]
        shown = {target.name: target.shown for target in report.targets}
        rows.append([report.title, f"{figure(report.figures['streamds'])} {unit}", *(shown.get(r, "") for r in ratios)])
    return table(["Workload", "streamds", *ratios], rows)


def _missed(reports: dict[str, Report]) -> str:
    targets = [(name, target) for name, report in reports.items() for target in report.targets]
    rows = [[f"`{name}`", target.name, target.shown, target.goal] for name, target in targets if not target.met]
    losses = [loss for report in reports.values() for loss in report.losses]
    blocks = [f"Of {len(targets)} targets, {len(targets) - len(rows)} are met."]
    blocks += [table(["Suite", "Missed", "Result", "Target"], rows)] if rows else []
    blocks += [table(["Workload", "Faster than streamds", "By"], losses)] if losses else []
    return "\n\n".join(blocks)


def _machines(reports: dict[str, Report]) -> str:
    return f"Measured on {'; and on '.join(sorted({report.machine for report in reports.values()}))}."


def _chart(reports: dict[str, Report]) -> str:
    width, left, longest, step = 760, 205, 480, 20
    marks, y = [], 8
    for name, unit in HEADLINES.items():
        report = reports[name]
        y += 24
        marks.append(f'<text x="16" y="{y}" font-size="14" font-weight="600">{escape(report.title)} ({unit})</text>')
        y += 10
        for side, rate in sorted(report.figures.items(), key=lambda entry: -entry[1]):
            bar = max(1.0, longest * rate / max(report.figures.values()))
            colour, weight = ("#0b6bcb", 600) if side == "streamds" else ("#a3adb8", 400)
            marks += [
                f'<text x="{left - 8}" y="{y + 12}" text-anchor="end" font-weight="{weight}">{escape(side)}</text>',
                f'<rect x="{left}" y="{y}" width="{bar:.1f}" height="15" rx="2" fill="{colour}"/>',
                f'<text x="{left + bar + 6:.1f}" y="{y + 12}" font-weight="{weight}">{figure(rate)}</text>',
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
