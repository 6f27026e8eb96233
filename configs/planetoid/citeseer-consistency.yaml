# CiteSeer with its public split, full batch, and a consistency loss. Tuned on validation: see docs/paper.md.
data:
  dataset: citeseer
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  consistency_weight: 1.0
  consistency_temperature: 0.3
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 64
      num_layers: 1
      heads: 2
      hops: 10
      alpha: 0.1
      share_weights: true
      input_dropout: 0.5
      dropout: 0.3
      edge_dropout: 0.5
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.005, weight_decay: 0.05}
lr_scheduler: null
early_stopping:
  patience: 50
trainer:
  max_epochs: 300
