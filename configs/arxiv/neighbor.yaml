# ogbn-arxiv with neighbor sampling: 23 steps an epoch, with all edges among the sampled nodes.
auto: false
data:
  dataset: ogbn-arxiv
  standardize: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [5, 3], batch_size: 4096, subgraph_type: induced}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 64, num_layers: 2, heads: 8, hops: 4, dropout: 0.1}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.01}
trainer:
  max_epochs: 10
