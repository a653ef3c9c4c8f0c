# Platonov et al., ICLR 2023. Binary, scored by ROC-AUC; data.split picks one of ten splits.
data:
  name: minesweeper
  undirected: true
