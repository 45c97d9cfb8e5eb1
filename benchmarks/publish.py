"""Adds runs to docs/results, and rewrites the manual's tables and charts from that folder."""

import argparse
import pathlib
import re
from collections.abc import Sequence

from benchmarks import results
from benchmarks.report import charts, headline, sections
from benchmarks.results import Run

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = "docs/results"
#: The pages with generated regions, and the path from each to the performance page.
PAGES = {"docs/performance.md": "", "README.md": "docs/performance.md"}
_REGION = re.compile(r"(<!-- results: (\S+) -->).*?(<!-- /results -->)", re.DOTALL)


def rewritten(text: str, runs: Sequence[Run], performance_page: str) -> str:
    """Fills each region, named for a suite or "headline". One with no run is left as it is."""

    def fill(region: re.Match[str]) -> str:
        start, name, end = region.groups()
        blocks = [sections.of_run(run) for run in runs if run["suite"] == name]
        if blocks and name in charts.CHARTS:
            blocks.insert(0, f"![{charts.CHARTS[name]}: jflash beside its peers]({name}.png)")
        if name == "headline":
            blocks = list(filter(None, [headline.of_runs(runs, performance_page)]))
        return "\n\n".join([start, *blocks, end]) if blocks else region[0]

    return _REGION.sub(fill, text)


def main(arguments: Sequence[str] | None = None, root: pathlib.Path = ROOT) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="JSON files of new runs")
    parser.add_argument("--partial", action="store_true", help="takes runs that lack cases too")
    options = parser.parse_args(arguments)
    new = {}
    for path in options.files:
        try:
            run = new[path.name] = results.load(path)
            count = len(run["records"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not a run: {error}")
        if count < run["cases"] and not options.partial:
            parser.error(
                f"{path} has {count} of its {run['cases']} cases, and --partial is not set"
            )
    for name, run in new.items():
        results.save(run, root / RESULTS / name)

    runs = results.load_all(root / RESULTS)
    for page, performance_page in PAGES.items():
        path = root / page
        text = path.read_text(encoding="utf-8")
        path.write_text(rewritten(text, runs, performance_page), encoding="utf-8")
    for run in runs:
        if run["suite"] in charts.CHARTS:
            charts.draw(run, root / "docs" / f"{run['suite']}.png")
    print(f"Published {len(runs)} runs.")


if __name__ == "__main__":
    main()
