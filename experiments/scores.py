"""Train the tuned configs on three splits each, and list their scores.

    python -m experiments.scores [--cases CASE ...] [--splits N]

The graphs are read from graphs/ under $GTSCALE_TEST_DATA. The runs stay in the output folder, so the same command goes
on where it was interrupted.
"""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

from experiments.support import harness

# Each case is a config and its overrides.
CASES = {
    "minesweeper": ["minesweeper.yaml"],
    "minesweeper-no-label-input": ["minesweeper.yaml", "model.label_input=0"],
    "tolokers": ["tolokers.yaml"],
    "chameleon-filtered": ["chameleon-filtered.yaml"],
}


def scores(case: str, splits: range, folder: Path) -> harness.Row:
    config, *overrides = CASES[case]
    data = [f"data.root='{harness.data_folder() / 'graphs'}'", "data.download=false"]
    job = [str(harness.ROOT / "configs" / config), *data, *overrides, f"data.split={','.join(map(str, splits))}"]
    subprocess.run([sys.executable, "-m", "gtscale", "sweep", *job, f"--out={folder / case}"], check=True)
    runs = harness.read_csv(folder / case / "results.csv")
    return {
        "case": case,
        "metric": runs[0]["metric"],
        "mean val": fmean(float(run["val"]) for run in runs),
        **{f"test, split {run['data.split']}": float(run["test"]) for run in runs},
        "mean test": fmean(float(run["test"]) for run in runs),
    }


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--splits", type=int, choices=range(1, 11), default=3, help="how many (default: 3)")
    options = parser.parse_args()
    rows = [scores(case, range(options.splits), options.out / "scores") for case in options.cases]
    harness.report(rows, options.out / "scores.csv")


if __name__ == "__main__":
    main()
