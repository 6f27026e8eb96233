# For an ogbn-arxiv submission, on METIS parts. benchmarks/README.md gives each setting's source.
auto: false
data:
  dataset: ogbn-arxiv
  standardize: true
  direction_as_relation: true
  label_input: true
  hidden_share: 0.5
  sampler:
    class_path: magna_scale.ClusterSampler
    init_args: {num_parts: 9000, batch_size: 300, num_neighbors: [10]}
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 128
      num_layers: 2
      heads: 8
      hops: 4
      dropout: 0.25
      input_dropout: 0.25
      edge_dropout: 0.35
  label_smoothing: 0.1
correct_and_smooth:
  enabled: true
  num_correction_layers: 0
  smoothing_alpha: 0.8
  smoothing_norm: DAD
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.002}
tf32: true
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
