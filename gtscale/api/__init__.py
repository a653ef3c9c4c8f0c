"""What a script or a notebook calls. The commands are thin over the same functions.

training.py   `fit`
run.py        `load`, and the `Run` that both return
sharding.py   `shard`, which adds the planner and prepared graphs to the executor's own
objects.py    puts the user's model, loss, metric and optimiser into a config
in_memory.py  puts DataFrames or a PyG `Data` into a config
"""
