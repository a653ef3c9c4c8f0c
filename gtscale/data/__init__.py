"""Graphs on disk: readers, the prepared store and partitions. Nothing here imports torch."""

from gtscale.data.catalog import GraphSize, known_size
from gtscale.data.dataset import Dataset
from gtscale.data.locate import on_disk
from gtscale.data.readers.pyg import save_pyg
from gtscale.data.store import load

__all__ = ["Dataset", "GraphSize", "known_size", "load", "on_disk", "save_pyg"]
