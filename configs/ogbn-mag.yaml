# Open Graph Benchmark (Hu et al., 2020): papers, authors, institutions and fields. The task is each paper's venue.
# This job has never run on the full graph, and its settings are not tuned.
data:
  name: ogbn-mag
  undirected: true  # As stored, nothing leads to an author.
model:
  conv: sehgnn  # or hgt
  layers: 2
train:
  precision: bf16  # On a CPU without bf16 instructions, fp32 is much faster.
