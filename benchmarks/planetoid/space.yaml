# The values that were searched for planetoid/cora and planetoid/citeseer, for `magna-scale tune --space`.
model.network:
  hidden_channels: [16, 32, 64]
  heads: [1, 2, 4, 8]
  hops: {low: 2, high: 24, log: true}
  alpha: {low: 0, high: 0.3, step: 0.025}
  attention_scale: {low: 0.01, high: 3, log: true}
  input_dropout: {low: 0, high: 0.9, step: 0.1}
  node_dropout: {low: 0, high: 0.8, step: 0.1}
  dropout: {low: 0, high: 0.9, step: 0.1}
  edge_dropout: {low: 0, high: 0.8, step: 0.1}
optimizer:
  lr: {low: 0.004, high: 0.1, log: true}
  weight_decay: {low: 0.00005, high: 0.005, log: true}
