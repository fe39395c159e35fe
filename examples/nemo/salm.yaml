memguard:
  memory_fraction: 0.85
  memory_limit: null
  adopt_sampler: grow # Batches start small and fill the budget. With "shrink", batch_tokens is the ceiling.

trainer:
  devices: 1
  precision: bf16-true
  max_steps: 100000
  limit_train_batches: 5000 # The stream has no end.
  val_check_interval: ${trainer.limit_train_batches}
  limit_val_batches: 10
  use_distributed_sampler: false
  logger: false # exp_manager adds the logger and the checkpoints.
  enable_checkpointing: false

exp_manager:
  exp_dir: exp
  name: salm
  resume_if_exists: true
  resume_ignore_no_checkpoint: true

model:
  pretrained_llm: Qwen/Qwen3-1.7B
  pretrained_asr: nvidia/canary-1b-flash
  pretrained_weights: true
  prompt_format: qwen
  audio_locator_tag: <|audioplaceholder|>
  freeze_params: ['^llm\..+$', '^embed_tokens\..+$']
  perception:
    output_dim: 2048
    modality_adapter:
      _target_: nemo.collections.speechlm2.modules.perception.IdentityConnector
      d_model: 1024
  optimizer:
    _target_: torch.optim.AdamW
    lr: 3e-4

data:
  train_ds:
    input_cfg:
      - type: multimodal_conversation
        manifest_filepath: ${train_manifest}
        audio_locator_tag: ${model.audio_locator_tag}
    sample_rate: 16000
    prompt_format: ${model.prompt_format}
    token_equivalent_duration: 0.08
    use_multimodal_sampling: true
    measure_total_length: true
    use_bucketing: true
    batch_tokens: 512 # NeMo needs a value. Under "grow" it is not used.
    num_buckets: 10
    shuffle: true
    shard_seed: randomized # Each worker on each rank reads the whole manifest, in an order of its own.
    num_workers: 2

  validation_ds:
    sample_rate: 16000
    prompt_format: ${model.prompt_format}
    token_equivalent_duration: 0.08
    batch_size: 16
    num_workers: 0
    datasets:
      dev:
        input_cfg:
          - type: multimodal_conversation
            manifest_filepath: ${dev_manifest}
            audio_locator_tag: ${model.audio_locator_tag}

train_manifest: ???
dev_manifest: ???
