"""What a script or a notebook calls. The commands are thin over the same functions.

training    `fit`
run         `load`, and the `Run` that both return
objects     puts the user's model, loss, metric and optimiser into a config
digests     hashes those objects, to recognise a run
in_memory   puts DataFrames or a PyG `Data` into a config
sharding    `shard`, for a script with a training loop of its own
shard_plan  asks the planner for that shard's strategy
"""
