"""The guard's options from LightningCLI.

python -m examples.config.with_cli fit -c examples/config/with_cli.yaml --trainer.callbacks.memory_fraction=80%
"""

from pytorch_lightning.cli import LightningCLI

from examples.config.task import Task

if __name__ == "__main__":
    LightningCLI(Task)
