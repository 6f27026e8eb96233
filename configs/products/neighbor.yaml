# ogbn-products with neighbor sampling. Wider fan-outs reach millions of edges among the sampled nodes.
auto: false
data:
  dataset: ogbn-products
  standardize: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [5, 3], batch_size: 1024, subgraph_type: induced}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 128, num_layers: 2, heads: 4, hops: 4, dropout: 0.1, share_weights: true}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
