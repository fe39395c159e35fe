"""The guard's options from Hydra.

python -m examples.config.with_hydra memguard.memory_fraction=80%
"""

import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig

from examples.config.task import Task


@hydra.main(config_path=".", config_name="with_hydra", version_base=None)
def main(config: DictConfig) -> None:
    instantiate(config.trainer, _convert_="all").fit(Task(), ckpt_path=config.resume)


if __name__ == "__main__":
    main()
