# Link prediction on CiteSeer, with the split and the negatives of Li et al., NeurIPS 2023.
# The five tables are in github.com/selinceydeli/LPFormer. Their ids are the row numbers of CiteSeer's nodes.
data:
  name: citeseer
  undirected: true
  task: link
  links:
    train: data/citeseer-links/train_pos.txt
    val: data/citeseer-links/valid_pos.txt
    test: data/citeseer-links/test_pos.txt
    val_negatives: data/citeseer-links/valid_neg.txt
    test_negatives: data/citeseer-links/test_neg.txt
# With so few links, one wide layer and a decoder without weights do best. Chosen on the validation score.
model: {conv: gcn, block: plain, layers: 1, hidden: 256, dropout: 0.5, link_width: 256, decoder: dot}
train: {epochs: 100, lr: 0.001, link_share: 0.5, negatives: 4}
