# GAT with its paper's settings for PubMed.
auto: false
data:
  dataset: pubmed
  normalize_rows: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.baselines.GAT
    init_args: {hidden_channels: 64, num_layers: 2, heads: 8, output_heads: 8, dropout: 0.6}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01, weight_decay: 0.001}
lr_scheduler: null
early_stopping:
  patience: 100
trainer:
  max_epochs: 500
