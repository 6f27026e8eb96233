# Cora with the paper's blocks at the paper's size, and nothing added. See benchmarks/README.md.
auto: false
data:
  dataset: cora
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 512
      num_layers: 6
      heads: 8
      hops: 8
      alpha: 0.15
      top_k: 5
      share_weights: true
      expansion: 4
      input_dropout: 0.6
      dropout: 0.25
      edge_dropout: 0.1
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.0002, weight_decay: 0.00001}
trainer:
  max_epochs: 100
  gradient_clip_val: 1.0
