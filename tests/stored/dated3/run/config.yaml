seed_everything: 0
data:
  dataset: graph
  task: null
  tables:
    nodes: null
    edges: null
    features: null
    node_header: null
    edge_header: null
    id_column: id
    label_column: label
    split_column: split
    source_column: source
    target_column: target
    type_column: type
    ignore_columns: []
    category_columns:
    - colour
    token_columns:
    - tags
    text_columns: []
    text_encoder: hashed
    date_columns: []
    day_first: null
    edge_columns:
    - amount
    unlabelled: null
    fill_gaps: mean
    decimal_comma: false
    decimal_point: false
    duplicate_ids: null
    unknown_nodes: null
    directed: true
    split_seed: 0
    valid_share: 0.2
    test_share: 0.2
    split_by_date: day
    split_dates: []
    node_types: null
    edge_types: null
    label_type: null
  root: data
  store_dir: stores
  stage_dir: null
  sampler:
    class_path: magna_scale.NeighborSampler
    init_args:
      num_neighbors:
      - 5
      - 3
      batch_size: 16
      subgraph_type: induced
      max_edges: 10000000
  inductive: false
  use_features: true
  feature_file: null
  feature_dtype: float32
  label_input: false
  hidden_share: 0.5
  standardize: true
  keep_zeros: true
  feature_power: 1.0
  normalize_rows: false
  symmetrize: true
  direction_as_relation: false
  evaluation: exact
  sampled_validation: false
  chunk_size: 4096
  num_workers: null
  features_on_gpu: null
  gpu_memory_gb: null
  memory_gb: null
  scratch_dir: null
  scratch_dtype: float32
model:
  network:
    class_path: magna_scale.MAGNA
    init_args:
      hidden_channels: 4
      num_layers: 1
      dropout: 0.5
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
      backend: auto
  label_smoothing: 0.0
  consistency_weight: 0.0
  consistency_temperature: 0.5
  consistency_passes: 2
  consistency_warmup: 0
  class_weights: null
  monitor: roc_auc
early_stopping:
  patience: null
  min_delta: 0.0
checkpoint_minutes: 10.0
tf32: false
correct_and_smooth:
  enabled: false
  num_correction_layers: 50
  correction_alpha: 0.8
  correction_norm: DAD
  scale: null
  num_smoothing_layers: 50
  smoothing_alpha: 0.8
  smoothing_norm: DAD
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
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 4
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
