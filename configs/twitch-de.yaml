# A graph from two CSV files: German Twitch streamers (Rozemberczki et al., 2021).
# Both files are in github.com/benedekrozemberczki/MUSAE, under input/edges and input/target.
data:
  edges: {path: data/twitch-de/DE_edges.csv, source: from, target: to}
  nodes: {path: data/twitch-de/DE_target.csv, id: new_id, label: mature, features: [days, views, partner]}
  undirected: true
  standardize: true
train:
  epochs: 100
