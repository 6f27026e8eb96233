# For an ogbn-products submission, with neighbor sampling. benchmarks/README.md gives each setting's source.
auto: false
data:
  dataset: ogbn-products
  standardize: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [5, 3], batch_size: 1024}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 256
      num_layers: 3
      heads: 4
      hops: 3
      dropout: 0.5
      input_dropout: 0.1
      edge_dropout: 0.1
  consistency_weight: 0.5
correct_and_smooth:
  enabled: true
  correction_alpha: 1.0
  correction_norm: DAD
  scale: 10.0
  smoothing_alpha: 0.8
  smoothing_norm: DA
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.003}
tf32: true
trainer:
  max_epochs: 50
  check_val_every_n_epoch: 10
