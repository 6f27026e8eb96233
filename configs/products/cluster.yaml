# ogbn-products on small METIS parts: 200 steps an epoch, in which each target also draws neighbors from outside them.
auto: false
data:
  dataset: ogbn-products
  standardize: true
  sampler:
    class_path: magna_scale.ClusterSampler
    init_args: {num_parts: 20000, batch_size: 100, num_neighbors: [5]}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 128
      num_layers: 2
      heads: 4
      hops: 3
      alpha: 0.05
      share_weights: true
      dropout: 0.1
      input_dropout: 0.2
      edge_dropout: 0.3
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 5
