# APPNP with its paper's network. For the other graphs, add --data.dataset citeseer or pubmed.
auto: false
data:
  dataset: cora
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.baselines.APPNP
    init_args: {hidden_channels: 64, num_layers: 2, hops: 10, alpha: 0.1, dropout: 0.5}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.0005}
lr_scheduler: null
early_stopping:
  patience: 100
trainer:
  max_epochs: 300
