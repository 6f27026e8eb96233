# Tolokers, as export.py writes it.
auto: false
data:
  tables: {directed: false}
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  monitor: roc_auc
  network:
    class_path: magna_scale.MAGNA
    init_args: {hidden_channels: 64, num_layers: 3, heads: 4, hops: 2, alpha: 0.1, dropout: 0.2}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.01}
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 5
