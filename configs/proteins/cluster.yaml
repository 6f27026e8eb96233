# ogbn-proteins in random parts. With 600 edges a node, a twentieth of the nodes keep 30 each.
auto: false
data:
  dataset: ogbn-proteins
  standardize: true
  sampler:
    class_path: magna_scale.ClusterSampler
    init_args: {num_parts: 40, batch_size: 2, partitioner: random}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 128, num_layers: 2, heads: 4, hops: 2, dropout: 0.1, share_weights: true}
  monitor: roc_auc
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 20
