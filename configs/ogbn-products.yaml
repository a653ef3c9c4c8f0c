# Open Graph Benchmark (Hu et al., 2020): 2.4M products, 124M edges, 47 classes.
data:
  name: ogbn-products
