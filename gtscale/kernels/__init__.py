"""Sparse operators on one device: the graph, the differentiable operators and their backends."""
