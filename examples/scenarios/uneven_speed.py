"""``cudnn.benchmark`` is on while shapes vary, the allocator retries now and then, and a kernel times out.

The guard prices the new shapes and the retries, warns about the setting, and calls the timeout ``not_oom``.
The timeout is simulated, with the driver's own words: a data-centre GPU has no watchdog to end a kernel.
"""

from pathlib import Path

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.scenarios import common
from examples.scenarios.common import ON_CUDA, Batch, Utterance
from memguard import MemGuard
from memguard.units import GIB

# On CUDA a step needs 7 to 10 GiB, which does not fit beside the side stream's cache.
LIMIT, BATCH_SIZE, FEATURES, CHANNELS, LAYERS = ("16GiB", 24, 80, 64, 16) if ON_CUDA else ("16MiB", 2, 16, 2, 2)
SIDE_STREAM_BYTES, SIDE_STREAM_STEPS = 11 * GIB, 5
LENGTHS, TIMEOUT_STEP = range(1040, 880, -20), 48
TIMEOUT = (
    "CUDA error: the launch timed out and was terminated\n"
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect."
)


class ConvEncoder(common.AdamModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(CHANNELS if layer else 1, CHANNELS, 3, padding=1) for layer in range(LAYERS)
        )
        self.timeouts = 0

    def training_step(self, batch: Batch) -> Tensor:
        if self.global_step == TIMEOUT_STEP:
            self.timeouts += 1
            raise RuntimeError(TIMEOUT)
        hidden = batch["features"][:, None]
        for layer in self.layers:
            hidden = layer(hidden).relu_()
        return hidden.mean()


class SideJob(pl.Callback):
    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if ON_CUDA and trainer.global_step > len(LENGTHS) and trainer.global_step % SIDE_STREAM_STEPS == 0:
            common.work_on_a_side_stream(SIDE_STREAM_BYTES)


def run(out: Path) -> list[str]:
    lengths = [LENGTHS[step % len(LENGTHS)] for step in range(TIMEOUT_STEP + 1) for _ in range(BATCH_SIZE)]
    utterances = [Utterance(f"utt-{index}", size) for index, size in enumerate(lengths)]
    loader = DataLoader(utterances, batch_size=BATCH_SIZE, collate_fn=common.RandomBatch(FEATURES))
    model, guard = ConvEncoder(), MemGuard(memory_limit=LIMIT)
    try:
        common.make_trainer(out, guard, SideJob(), benchmark=True).fit(model, loader)
    except RuntimeError as error:
        if str(error) != TIMEOUT:
            raise

    return [
        *(
            f"{row.signature}: {1000 * row.first_seconds:.1f} ms at first, then {1000 * row.repeat_seconds:.1f} ms"
            for row in guard.table()
            if row.first_seconds and row.repeat_seconds
        ),
        *common.events(out, "end")[0]["pace"],
        *(notice["text"] for notice in common.events(out, "notice") if notice["kind"] == "cudnn_benchmark"),
        *map(common.describe, common.events(out, "oom")),
        f"{common.totals(out)}, attempts at the step that timed out={model.timeouts}",
    ]


if __name__ == "__main__":
    common.main(run, "uneven_speed")
