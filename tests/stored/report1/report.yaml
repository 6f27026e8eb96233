data:
  dataset: demo
  task: null
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args:
      num_neighbors:
      - 5
      - 3
      batch_size: 1024
      subgraph_type: induced
      max_edges: 10000000
  inductive: false
  use_features: true
  feature_file: null
  feature_dtype: float32
  label_input: false
  hidden_share: 0.5
  standardize: false
  keep_zeros: false
  feature_power: 1.0
  normalize_rows: false
  symmetrize: true
  direction_as_relation: false
  evaluation: exact
  sampled_validation: false
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 4
      num_layers: 1
      dropout: 0.0
      input_dropout: 0.0
      node_dropout: 0.0
      shallow: false
      scale_residuals: false
      layer_norm: true
      feed_forward: true
      expansion: 2
      heads: 1
      hops: 2
      alpha: 0.15
      negative_slope: 0.2
      edge_dim: null
      share_weights: false
      top_k: null
      edge_dropout: 0.0
      add_self_loops: true
      attention_scale: 1.0
      degree_normalization: false
  label_smoothing: 0.0
  consistency_weight: 0.0
  consistency_temperature: 0.5
  consistency_passes: 2
  consistency_warmup: 0
  class_weights: null
  monitor: accuracy
early_stopping:
  patience: null
  min_delta: 0.0
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.01
    amsgrad: false
    maximize: false
    foreach: null
    capturable: false
    differentiable: false
    fused: null
lr_scheduler:
  class_path: magna_scale.WarmupCosineLR
  init_args:
    warmup: 0.1
    total_steps: null
trainer:
  max_epochs: 1
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  sync_batchnorm: false
correct_and_smooth:
  enabled: false
tf32: false
