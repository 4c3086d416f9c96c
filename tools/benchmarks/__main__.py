"""Runs streamds beside its peers, and prints the results."""

import argparse
import importlib
import os
import sys
import time
import traceback
from pathlib import Path

from .harness import ROOT, Bench
from .report import Report, table
from .suites import SUITES

# No peer may look for updates, report usage, or ask a cloud's metadata service for credentials.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"by default all: {', '.join(SUITES)}")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("STREAMDS_PUBLIC_DATA") or ROOT.parent / "shared/data",
        help="the folder of public datasets (default: $STREAMDS_PUBLIC_DATA, or ../shared/data from the checkout)",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=ROOT / ".tools/bench",
        help="where prepared data and results are kept (default: .tools/bench)",
    )
    parser.add_argument("--quick", action="store_true", help="one run each, short limits, less data: rough figures")
    parser.add_argument("--check", action="store_true", help="list the targets, and exit with 1 if one is missed")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="run only the suites named, if any; then put the kept results into docs/benchmarks.md and the README",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    options.suites = options.suites or ([] if options.write_docs else list(SUITES))
    if options.suites and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder. Give --data; docs/benchmarks.md says what it must hold.")
    return options


def check(reports: dict[str, Report]) -> bool:
    """Prints each target as met or missed, and says whether all are met."""
    targets = [(suite, target) for suite, report in reports.items() for target in report.targets]
    rows = [[suite, each.name, each.shown, each.goal, "met" if each.met else "MISSED"] for suite, each in targets]
    met = sum(target.met for _, target in targets)
    print(f"\n{table(['Suite', 'Measure', 'Result', 'Target', ''], rows)}\n\n{met} of {len(targets)} targets are met.")
    return met == len(targets)


def main() -> int:
    options = parse()
    bench = Bench(options.data.resolve(), options.cache.resolve(), options.quick)
    os.environ.update(ENVIRONMENT, HF_DATASETS_CACHE=str(bench.cache / "datasets"))
    os.environ.pop("TOKENIZERS_PARALLELISM", None)  # Unset, the peers' tokenizer uses all cores, and forks safely.
    began, reports, failed = time.monotonic(), {}, []
    for name in options.suites:
        print(f"\n=== {name} ===", flush=True)
        suite_began = time.monotonic()
        try:
            module = importlib.import_module(f".suites.{SUITES[name]}", __package__)
            print(module.__doc__, flush=True)  # It gives the suite's method.
            report = getattr(module, name)(bench)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            bench.result(name).unlink(missing_ok=True)
            continue
        report.save(bench.result(name), bench.machine())
        reports[name] = report
        print(f"\n{report.markdown()}\n\n({time.monotonic() - suite_began:.0f} s)", flush=True)
    if options.suites:
        print(f"\nThe suites took {time.monotonic() - began:.0f} s.")
    all_met = not options.check or check(reports)
    for name in failed:
        print(f"FAILED: the suite {name}; its error is above.")
    if options.write_docs:
        from . import page  # It imports the peers, which must first see ENVIRONMENT.

        page.write({name: Report.load(bench.result(name)) for name in SUITES if bench.result(name).exists()})
    return int(options.check and (bool(failed) or not all_met))


if __name__ == "__main__":
    sys.exit(main())
