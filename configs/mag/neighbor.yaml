# ogbn-mag with neighbor sampling. Batches keep only the drawn edges, since a field of study can have most papers.
auto: false
data:
  dataset: ogbn-mag
  standardize: true
  label_input: true
  hidden_share: 1.0
  direction_as_relation: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [15, 5], batch_size: 512, subgraph_type: directional}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 256, num_layers: 2, heads: 4, hops: 2, dropout: 0.2, share_weights: true}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.002}
trainer:
  max_epochs: 10
