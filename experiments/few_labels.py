"""Compare `suggest` with a random choice of what to label, and edge priority with uniform edge dropout.

    python -m experiments.few_labels [--graphs cora citeseer] [--seeds 10]

The labels outside the public splits are hidden, and the labeller reveals those that it is asked for. Every comparison
is between runs of the same seed. A gain counts only if its 95% confidence interval excludes 0.
"""

import io
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from copy import copy
from itertools import product
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch_geometric.data import Data

import gtscale
from experiments.support import harness
from gtscale import data
from gtscale.config import load_config

# A usual GCN. Nothing here, or in what is compared, was tuned on these graphs.
MODEL = {"conv": "gcn", "block": "plain", "layers": 2, "hidden": 64, "dropout": 0.5}
TRAIN = {"epochs": 60, "lr": 0.01, "eval_every": 2}
ROUNDS, BUDGET = 3, 40
DROP_RATES = 0.2, 0.5

# Test accuracies by what is compared, and then by "ours" or "baseline".
Scores = dict[tuple[str, str], float]


def one_seed(graph: str, seed: int) -> Scores:
    torch.set_num_threads(1)
    source = load_config(None, [f"data.path={harness.data_folder()}/graphs/{graph}", "data.undirected=true"]).data
    dataset = data.load(source)
    truth = torch.tensor(np.nan_to_num(dataset.labels[:, 0], nan=-1)).long()
    targets = np.repeat(np.arange(dataset.num_nodes), np.diff(dataset.offsets))
    x = torch.tensor(dataset.features if isinstance(dataset.features, np.ndarray) else dataset.features.toarray())
    edges = torch.tensor(np.stack([dataset.sources, targets]))
    masks = {f"{split}_mask": torch.tensor(getattr(dataset, split)) for split in ("train", "val", "test")}
    whole = Data(x, edges, y=truth, **masks).subgraph(truth >= 0)  # Nobody could label 15 of Citeseer's nodes.
    given, held_out = whole.train_mask, whole.val_mask | whole.test_mask

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):

        def fit(train: torch.Tensor, **keys: Any) -> gtscale.Run:
            known = copy(whole).update({"y": whole.y.where(train | held_out, -1), "train_mask": train})
            job = {"data": {"store": folder}, "model": MODEL, "train": TRAIN | {"seed": seed} | keys}
            return gtscale.fit(job, f"output={tempfile.mkdtemp(dir=folder)}", data=known)

        def accuracy(run: gtscale.Run) -> float:
            return 100 * (run.summary or {})["test"]

        run = fit(given)
        scores = {("no further label, no edge dropout", "baseline"): accuracy(run)}
        suggested, drawn = given.clone(), given.clone()
        at_random = np.random.default_rng(seed).permutation(np.flatnonzero(~(given | held_out)))
        for asked in range(BUDGET, ROUNDS * BUDGET + 1, BUDGET):
            suggested[run.suggest(BUDGET)["id"].tolist()], drawn[at_random[:asked]] = True, True
            run, case = fit(suggested), f"{asked} further labels: suggested against random"
            scores[case, "ours"], scores[case, "baseline"] = accuracy(run), accuracy(fit(drawn))
        for rate, who in product(DROP_RATES, ("ours", "baseline")):
            run = fit(given, edge_dropout=rate, edge_priority=who == "ours")
            scores[f"edge dropout of {rate}: priority against uniform", who] = accuracy(run)
    return scores


def comparison(ours: list[float], baseline: list[float]) -> dict[str, str]:
    """Return the cells of one row: each side's mean and deviation, and the mean gain with its confidence interval."""
    sides = {"ours": ours, "baseline": baseline}
    cells = {who: f"{statistics.mean(x):.1f} ± {statistics.stdev(x):.1f}" if x else "" for who, x in sides.items()}
    if not ours:
        return cells
    gains = np.subtract(ours, baseline)
    margin = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    verdict = "none" if abs(gains.mean()) <= margin else "a gain" if gains.mean() > 0 else "a loss"
    interval = f"{gains.mean():+.2f} ({gains.mean() - margin:+.2f} to {gains.mean() + margin:+.2f})"
    return cells | {"gain (95% interval)": interval, "beyond the noise": verdict}


def main() -> None:
    parser = harness.argument_parser(__doc__, "results/few_labels.csv")
    parser.add_argument("--graphs", nargs="+", choices=["cora", "citeseer"], default=["cora", "citeseer"])
    parser.add_argument("--seeds", type=int, choices=range(2, 101), default=10, metavar="N", help="how many")
    options, rows = parser.parse_args(), []
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for graph in options.graphs:
            found = defaultdict(list)
            for scores in pool.map(one_seed, [graph] * options.seeds, range(options.seeds)):
                for key, score in scores.items():
                    found[key].append(score)
            for case in dict.fromkeys(case for case, _ in found):
                rows.append({"graph": graph, "case": case, **comparison(found[case, "ours"], found[case, "baseline"])})
    harness.report(rows, options.out)


if __name__ == "__main__":
    main()
