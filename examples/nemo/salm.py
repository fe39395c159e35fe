"""NeMo's speech language model, with the guard added and no batch size tuned.

python examples/nemo/salm.py train_manifest=train.jsonl dev_manifest=dev.jsonl
"""

import lightning.pytorch as pl
from nemo.collections.speechlm2 import SALM, DataModule, SALMDataset
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import DictConfig, OmegaConf

from memguard import MemGuard


def train(cfg: DictConfig, *callbacks: pl.Callback) -> None:
    OmegaConf.resolve(cfg)
    trainer = pl.Trainer(**resolve_trainer_cfg(cfg.trainer), callbacks=[MemGuard(**cfg.memguard), *callbacks])
    exp_manager(trainer, cfg.exp_manager)
    with trainer.init_module():
        model = SALM(OmegaConf.to_container(cfg.model))
    trainer.fit(model, DataModule(cfg.data, tokenizer=model.tokenizer, dataset=SALMDataset(model.tokenizer)))


if __name__ == "__main__":
    hydra_runner(config_path=".", config_name="salm")(train)()
