"""A digest changes with whatever changes an object's behaviour, and with nothing else."""

import pytest

from gtscale.api.digests import settings_digest
from tests.ranks import launch

IMPORTS = """
import argparse, dataclasses, functools, logging, pathlib, numpy, pandas, torch
import torch_geometric.nn as pyg
"""
# Each defines `it`, in which X stands for a setting.
SETTINGS = [
    "rate = X; it = lambda: rate",
    "args = argparse.Namespace(lr=X); it = lambda: args.lr",
    "options = {'train': {'lr': [X]}}; it = lambda: options['train']",
    "@dataclasses.dataclass\nclass Options:\n lr: float = 0\noptions = Options(X); it = lambda: options.lr",
    "class Options:\n lr = X\nit = lambda: Options.lr",
    "rate = X; it = lambda rows: sum(rate * row for row in rows)",
    "def helper(): return X\nit = lambda: helper()",
    "it = (lambda rate: lambda: rate)(X)",
    "it = functools.partial(torch.optim.SGD, lr=X)",
    "def it(*, rate=X): pass",
    "weights = numpy.array([1, X]); it = lambda: weights",
    "it = pyg.MLP([4, 4, 2], dropout=X)",
    "it = pyg.GAT(4, 4, 2, dropout=X)",
    "it = pyg.Sequential('x, e', [(pyg.GATConv(4, 4, negative_slope=X), 'x, e -> x')])",
    "class Base(torch.nn.Module):\n def forward(self): return X\nclass Net(Base): pass\nit = Net()",
    "names = {'a', 'b', 'c', X}; it = lambda: names",
    "loop = [X]; loop.append(loop); others = logging.getLogger(), pandas.DataFrame(); it = lambda: (loop, others)",
]


def digest(source, value=0.5):
    names = {"__name__": "__main__"}
    exec(IMPORTS + source.replace("X", str(value)), names)
    return settings_digest(names["it"])


@pytest.mark.parametrize("source", SETTINGS)
def test_a_setting_counts(source):
    assert digest(source) == digest(source) != digest(source, 0.25)


def test_weights_comments_and_unread_variables_do_not_count():
    net = "class Net(torch.nn.Linear):\n def forward(self): return self.a  # X\na = X; it = Net(2, 2)"
    assert digest(net) == digest(f"{net}.eval()", 0.25)


@pytest.mark.slow
def test_another_process_finds_the_same_digests(request):
    script = "from tests.api.test_digests import *; print(*map(digest, SETTINGS))"
    done = launch("-c", script, cwd=request.config.rootpath, env={"PYTHONHASHSEED": "7"})
    assert done.stdout.split() == list(map(digest, SETTINGS)), done.stderr
