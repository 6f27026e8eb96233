# CiteSeer with its public split, full batch. Tuned on validation: see benchmarks/README.md.
auto: false
data:
  dataset: citeseer
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      shallow: true
      hidden_channels: 64
      num_layers: 1
      heads: 2
      hops: 8
      alpha: 0.1
      share_weights: true
      attention_scale: 0.2
      degree_normalization: true
      input_dropout: 0.5
      node_dropout: 0.5
      dropout: 0.5
      edge_dropout: 0.2
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.0054, weight_decay: 0.001}
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 5
