trainer:
  max_steps: 30
  use_distributed_sampler: false
  callbacks:
    - class_path: memguard.MemGuard
      init_args:
        memory_fraction: 0.85
        memory_limit: 2GiB # Leave it out to use the whole card.
