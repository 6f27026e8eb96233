# ogbn-arxiv on 400 METIS parts, without neighbors from outside them: 20 steps an epoch.
auto: false
data:
  dataset: ogbn-arxiv
  standardize: true
  sampler:
    class_path: magna_scale.ClusterSampler
    init_args: {num_parts: 400, batch_size: 20}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 64, num_layers: 2, heads: 8, hops: 4, dropout: 0.1}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.01}
trainer:
  max_epochs: 10
