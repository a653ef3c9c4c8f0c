"""Graphs on disk. Nothing here imports torch.

`load` (in `loading.py`) asks `locate.py` for the source's files, which `datasets/` downloads if need be. One of
`readers/` reads them, `prepare/` writes the arrays, and `store/` describes and opens the result. `transforms/` holds
what is fitted on the way, which `load_new` applies to another graph.
"""

from gtscale.data.datasets.catalog import GraphSize, known_size
from gtscale.data.loading import load
from gtscale.data.locate import on_disk
from gtscale.data.readers.pyg import save_pyg
from gtscale.data.store.dataset import Dataset

__all__ = ["Dataset", "GraphSize", "known_size", "load", "on_disk", "save_pyg"]
