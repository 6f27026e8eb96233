# For an ogbn-papers100M submission, with neighbor sampling. benchmarks/README.md gives each setting's source.
auto: false
data:
  dataset: ogbn-papers100M
  feature_dtype: float16
  standardize: true
  sampled_validation: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [15, 10], batch_size: 1024}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 256
      num_layers: 2
      heads: 4
      hops: 3
      dropout: 0.2
      edge_dropout: 0.1
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.002}
tf32: true
trainer:
  max_epochs: 30
