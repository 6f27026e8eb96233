# For an ogbn-proteins submission, in random parts. benchmarks/README.md gives each setting's source.
auto: false
data:
  dataset: ogbn-proteins
  standardize: true
  label_input: true
  sampler:
    class_path: magna_scale.ClusterSampler
    init_args: {num_parts: 30, batch_size: 3, partitioner: random}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 256
      num_layers: 4
      heads: 4
      hops: 2
      dropout: 0.25
      edge_dropout: 0.1
  monitor: roc_auc
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.003}
tf32: true
trainer:
  max_epochs: 500
  check_val_every_n_epoch: 20
