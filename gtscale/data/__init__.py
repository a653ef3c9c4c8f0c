"""Graphs on disk: readers, the prepared store and partitions. Nothing here imports torch."""
