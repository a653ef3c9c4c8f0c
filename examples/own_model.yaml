# The example's class under gtscale's trainer. From the repository's root:
#   gtscale verify examples/own_model.yaml
#   torchrun --nproc-per-node 2 -m gtscale train examples/own_model.yaml
data:
  name: synthetic
model:
  class: examples.pyg_one_device:Net
  args: {dropout: 0.2}
train:
  epochs: 60
  lr: 0.01
