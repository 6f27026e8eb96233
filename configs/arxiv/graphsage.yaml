# GraphSAGE on ogbn-arxiv, with the settings of OGB's baseline.
auto: false
data:
  dataset: ogbn-arxiv
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.baselines.GraphSAGE
    init_args: {hidden_channels: 256, num_layers: 3, dropout: 0.5, batch_norm: true}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.01}
lr_scheduler: null
trainer:
  max_epochs: 500
