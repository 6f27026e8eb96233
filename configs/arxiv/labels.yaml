# ogbn-arxiv without features: from the training labels and the directed edges alone.
auto: false
data:
  dataset: ogbn-arxiv
  use_features: false
  label_input: true
  hidden_share: 1.0
  direction_as_relation: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [20, 5], batch_size: 4096}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 64
      num_layers: 2
      heads: 4
      hops: 3
      alpha: 0.1
      dropout: 0.1
      input_dropout: 0.2
      edge_dropout: 0.2
      node_dropout: 0.3
      degree_normalization: true
correct_and_smooth:
  enabled: true
  num_correction_layers: 0
  num_smoothing_layers: 10
  smoothing_alpha: 0.6
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.01}
trainer:
  max_epochs: 12
