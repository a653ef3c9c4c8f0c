# Sen et al., 2008, with the split of Yang et al., 2016. Seven classes; the features are stored sparsely.
data:
  name: cora
  undirected: true
# With 140 labels a small model does best, and peaks early. Chosen on the validation score.
model: {conv: agnn, block: plain, layers: 8, dropout: 0.5}
train: {epochs: 30, eval_every: 1}
