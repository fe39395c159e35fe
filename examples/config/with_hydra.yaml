memguard:
  _target_: memguard.MemGuard
  memory_fraction: 0.85
  memory_limit: 2GiB # null uses the whole card.

trainer:
  _target_: pytorch_lightning.Trainer
  max_steps: 30
  use_distributed_sampler: false
  callbacks:
    - ${memguard}

resume: null
