memguard:
  memory_fraction: 0.85
  memory_limit: null
  adopt_sampler: shrink # batch_duration is the ceiling. With "grow", batches fill the budget.

trainer:
  devices: 1
  max_steps: 100000
  val_check_interval: 1000
  check_val_every_n_epoch: null # Count steps across epochs, whose length changes with the batch sizes.
  use_distributed_sampler: false
  logger: false # exp_manager adds the logger and the checkpoints.
  enable_checkpointing: false

exp_manager:
  exp_dir: exp
  name: conformer-transducer
  resume_if_exists: true
  resume_ignore_no_checkpoint: true
  checkpoint_callback_params: { monitor: val_wer, mode: min }

model:
  sample_rate: 16000
  labels: [" ", a, b, c, d, e, f, g, h, i, j, k, l, m, "n", o, p, q, r, s, t, u, v, w, x, "y", z, "'"]
  log_prediction: false
  model_defaults: { enc_hidden: 176, pred_hidden: 320, joint_hidden: 320 }

  train_ds:
    manifest_filepath: ???
    use_lhotse: true
    use_bucketing: true
    batch_duration: 600
    num_buckets: 30
    shuffle: true
    shard_seed: 0 # Ranks that share one manifest need the same seed.
    num_workers: 4

  validation_ds:
    manifest_filepath: ???
    use_lhotse: true
    batch_size: 16
    shuffle: false
    num_workers: 0

  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    features: 80

  encoder:
    _target_: nemo.collections.asr.modules.ConformerEncoder
    feat_in: ${model.preprocessor.features}
    d_model: ${model.model_defaults.enc_hidden}
    n_layers: 16
    n_heads: 4
    sync_max_audio_length: false # An all-reduce in every forward, which one rank could not repeat.

  decoder:
    _target_: nemo.collections.asr.modules.RNNTDecoder
    prednet:
      pred_hidden: ${model.model_defaults.pred_hidden}
      pred_rnn_layers: 1

  joint:
    _target_: nemo.collections.asr.modules.RNNTJoint
    fuse_loss_wer: true
    fused_batch_size: 4
    jointnet:
      joint_hidden: ${model.model_defaults.joint_hidden}
      activation: relu

  decoding:
    strategy: greedy_batch
    greedy: { max_symbols: 10 }

  optim:
    name: adamw
    lr: 1e-3
    sched: { name: CosineAnnealing, warmup_steps: 1000, max_steps: "${trainer.max_steps}" }
