"""NeMo's own recipe for a transducer, with the guard added.

python examples/nemo/train.py model.train_ds.manifest_filepath=train.json model.validation_ds.manifest_filepath=dev.json
"""

import lightning.pytorch as pl
from nemo.collections.asr.models import EncDecRNNTModel
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import DictConfig

from memguard import MemGuard


@hydra_runner(config_path=".", config_name="conformer_transducer")
def main(cfg: DictConfig) -> None:
    # Not under trainer.callbacks in the YAML: NeMo builds only its own and Lightning's classes from there.
    trainer = pl.Trainer(**resolve_trainer_cfg(cfg.trainer), callbacks=[MemGuard(**cfg.memguard)])
    exp_manager(trainer, cfg.exp_manager)
    trainer.fit(EncDecRNNTModel(cfg=cfg.model, trainer=trainer))


if __name__ == "__main__":
    main()
