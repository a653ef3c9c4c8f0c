# Open Graph Benchmark (Hu et al., 2020): 169,343 papers, 1.2M citations, 40 classes.
data:
  name: ogbn-arxiv
  undirected: true  # as in OGB's baselines; as stored, a paper would see only those that cite it
