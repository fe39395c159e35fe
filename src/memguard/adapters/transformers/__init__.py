"""The adapter for transformers' Trainer. It does not import transformers, which memguard does not depend on."""
