# Cora with its public split, full batch, and a consistency loss. benchmarks/README.md says how it was found.
auto: false
data:
  dataset: cora
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  consistency_weight: 1.0
  consistency_temperature: 0.5
  consistency_passes: 4
  consistency_warmup: 0
  network:
    class_path: magna_scale.MAGNA
    init_args:
      shallow: true
      hidden_channels: 64
      num_layers: 1
      heads: 4
      hops: 8
      alpha: 0.1
      share_weights: true
      attention_scale: 0.2
      degree_normalization: true
      input_dropout: 0.5
      node_dropout: 0.5
      dropout: 0.5
      edge_dropout: 0.3
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.0005}
lr_scheduler: null
trainer:
  max_epochs: 1500
  check_val_every_n_epoch: 5
