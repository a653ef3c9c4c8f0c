"""One executor for every strategy: the ranks form a grid of node groups by head groups, and each holds a block.

Making a shard:
    strategies         the grid of each strategy, and the making of a shard
    cut                takes a block's edges out of the whole graph
    shard              `Shard`, a rank's view of the graph
    typed/             the shards of a graph with several types of nodes and edges

Shards that are derived from another:
    self_loops         with one self-loop on every node
    reverse            with every edge turned round
    pruning            without the edges that the loss does not need

Computing on a shard:
    operands           checks and casts an operator's tensors
    samples            folds an axis of samples into the heads or the channels
    block              the operators on a block that reads no other node group's rows
    split_block        the operators on a block that does; its fused attention is in `split_attention`
    unfused_attention  attention on either block as three kernels
    chunked_attention  GP-A2A's attention, overlapped with its all-to-alls
    edge_sums          degrees, and other sums over each row's edges
    sources            whole rows of the edges' sources, for work that no kernel does
    chunks             runs any function on chunks of the targets, with their sources
    across_nodes       `gtscale.reduce` and `gtscale.fetch`
    exchange/          how rows travel between ranks
    replicas           `sync_parameters` and `sync_gradients`

Catching a script's mistakes:
    agreement          ranks that shard different graphs, or with different options
    row_order          shards that are used together although their rows are in different orders
    loss               a term of the loss that would count once for each rank
    user_frames        finds the user's line that a warning is about
"""
