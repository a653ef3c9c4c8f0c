# Open Graph Benchmark (Hu et al., 2020): 169,343 papers, 1.2M citations, 40 classes.
# A paper sees only those that cite it, as stored. Add data.undirected=true to let it see both sides.
data:
  name: ogbn-arxiv
