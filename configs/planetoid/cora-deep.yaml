# planetoid/cora-paper with 24 blocks, whose residual branches are scaled. See benchmarks/README.md.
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
      hidden_channels: 64
      num_layers: 24
      scale_residuals: true
      heads: 4
      hops: 10
      alpha: 0.1
      share_weights: true
      input_dropout: 0.9
      dropout: 0.5
      edge_dropout: 0.5
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.005}
lr_scheduler: null
early_stopping:
  patience: 50
trainer:
  max_epochs: 300
