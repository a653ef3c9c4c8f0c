"""Graphs with several types of nodes and edges, which are flattened into one graph and sharded as any other."""
