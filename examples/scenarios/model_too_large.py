"""A model of 2.7 billion parameters is trained with Adam on a 24 GB GPU, which cannot hold even its state.

The guard keeps the optimizer's state on the host, and says what that costs. On the CPU, GiB become MiB.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.scenarios import common
from examples.scenarios.common import ON_CUDA, Batch, Utterance
from memguard import MemGuard

LIMIT, WIDTH, VOCABULARY, FRAMES = ("24GiB", 2560, 64_000, 128) if ON_CUDA else ("24MiB", 80, 2_000, 8)
FEATURES, LAYERS = 80, 32


class Recognizer(common.AdamModule):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(WIDTH, 20, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
        self.network = nn.Sequential(nn.Linear(FEATURES, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))

    def training_step(self, batch: Batch) -> Tensor:
        log_probs = self.network(batch["features"]).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(log_probs, batch["tokens"], batch["feature_lens"], batch["token_lens"])


def run(out: Path) -> list[str]:
    with torch.device("cuda" if ON_CUDA else "cpu"):
        model = Recognizer()
    utterances = [Utterance(f"utt-{index}", FRAMES, FRAMES // 4) for index in range(8)]
    loader = DataLoader(utterances, batch_size=1, collate_fn=common.RandomBatch(FEATURES, VOCABULARY))
    common.make_trainer(out, MemGuard(memory_limit=LIMIT)).fit(model, loader)

    return [
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters",
        *(notice["text"] for notice in common.events(out, "notice")),
        *map(common.describe, common.events(out, "oom")[:2]),
        common.totals(out),
    ]


if __name__ == "__main__":
    common.main(run, "model_too_large")
