"""The adapter to Lightning, and the only place for its private names.

Everything is taken from the running Trainer, since ``pytorch_lightning`` and ``lightning.pytorch`` may both be
installed, in different versions.
"""
