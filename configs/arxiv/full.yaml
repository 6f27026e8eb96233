# ogbn-arxiv in one batch, with the paper's network: 2 blocks of width 128, 8 heads, and K within its 3 to 6.
# Alpha, dropout, the rate and the epochs are our choices, and untuned.
auto: false
data:
  dataset: ogbn-arxiv
  standardize: true
  sampler:
    class_path: magna_scale.FullGraphSampler
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 128
      num_layers: 2
      heads: 8
      hops: 4
      alpha: 0.15
      dropout: 0.25
      input_dropout: 0.1
      edge_dropout: 0.1
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.005}
trainer:
  max_epochs: 500
  check_val_every_n_epoch: 5
