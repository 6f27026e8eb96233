# Cora with its public split, full batch. Tuned on validation: see benchmarks/README.md.
auto: false
data:
  dataset: cora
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
      heads: 4
      hops: 16
      alpha: 0.1
      share_weights: true
      attention_scale: 1.0
      degree_normalization: true
      input_dropout: 0.5
      node_dropout: 0.8
      dropout: 0.8
      edge_dropout: 0.7
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.000409}
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 5
