# PubMed with its public split, full batch. Tuned on validation: see benchmarks/README.md.
auto: false
data:
  dataset: pubmed
  feature_power: 0.5
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      shallow: true
      hidden_channels: 16
      num_layers: 1
      heads: 1
      hops: 10
      alpha: 0.1
      share_weights: true
      attention_scale: 0.03
      degree_normalization: true
      input_dropout: 0.3
      node_dropout: 0.5
      dropout: 0.3
      edge_dropout: 0.2
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.03, weight_decay: 0.0005}
trainer:
  max_epochs: 150
  check_val_every_n_epoch: 5
