# Amazon Photo, as export.py writes it.
auto: false
data:
  standardize: false
  tables: {directed: false}
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 64, num_layers: 2, heads: 4, hops: 2, alpha: 0.25, dropout: 0.5, input_dropout: 0.5, edge_dropout: 0.3}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 5
