# Sen et al., 2008, with the split of Yang et al., 2016. Seven classes; the features are stored sparsely.
data:
  name: cora
  undirected: true
