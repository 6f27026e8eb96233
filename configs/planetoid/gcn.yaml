# GCN with its paper's settings. For the other graphs, add --data.dataset citeseer or pubmed.
auto: false
data:
  dataset: cora
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.baselines.GCN
    init_args: {hidden_channels: 16, num_layers: 2, dropout: 0.5}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.0005}
lr_scheduler: null
early_stopping:
  patience: 100
trainer:
  max_epochs: 200
