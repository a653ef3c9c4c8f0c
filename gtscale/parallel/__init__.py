"""One executor for every strategy: the ranks form a grid of node groups by head groups, and each holds a block.

strategies         the grid of each strategy, and the making of a shard
shard              `Shard`, a rank's view of the graph
replicas           `sync_parameters` and `sync_gradients`
cut                takes a block's edges out of the whole graph
block              the operators on a block that reads no other node group's rows
split_block        the operators on a block that does; its fused attention is in `split_attention`
unfused_attention  attention on either block as three kernels
chunked_attention  GP-A2A's attention, overlapped with its all-to-alls
exchange/          how rows travel between ranks
samples            folds an axis of samples into the heads or the channels
self_loops         a shard with one self-loop on every node
pruning            a shard without the edges that the loss does not need
"""
