"""Fine-tuning models of transformers, through MemoryBatchSampler."""
