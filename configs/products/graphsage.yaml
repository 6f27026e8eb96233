# GraphSAGE on ogbn-products, with the settings of OGB's baseline with neighbor sampling.
auto: false
data:
  dataset: ogbn-products
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [15, 10, 5], batch_size: 1024, subgraph_type: directional}
model:
  network:
    class_path: magna_scale.baselines.GraphSAGE
    init_args: {hidden_channels: 256, num_layers: 3, dropout: 0.5}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 0.003}
lr_scheduler: null
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
