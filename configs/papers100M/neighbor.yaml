# ogbn-papers100M from disk, with neighbor sampling. An exact pass outlasts an epoch, so fit validates on batches.
auto: false
data:
  dataset: ogbn-papers100M
  feature_dtype: float16
  standardize: true
  sampled_validation: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [5, 3], batch_size: 1024, subgraph_type: induced}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 128, num_layers: 2, heads: 4, hops: 3, dropout: 0.1, share_weights: true}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 10
