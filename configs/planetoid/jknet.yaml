# JKNet, trained as GCN is. For the other graphs, add --data.dataset citeseer or pubmed.
auto: false
data:
  dataset: cora
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.baselines.JKNet
    init_args: {hidden_channels: 32, num_layers: 2, mode: cat, dropout: 0.5}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.0005}
lr_scheduler: null
early_stopping:
  patience: 100
trainer:
  max_epochs: 200
