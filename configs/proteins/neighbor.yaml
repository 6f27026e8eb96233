# ogbn-proteins with neighbor sampling. Batches keep only the drawn edges, since their nodes have a million among them.
auto: false
data:
  dataset: ogbn-proteins
  standardize: true
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args: {num_neighbors: [10, 3], batch_size: 512, subgraph_type: directional}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 128, num_layers: 2, heads: 4, hops: 2, dropout: 0.1, share_weights: true}
  monitor: roc_auc
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
