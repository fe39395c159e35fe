"""The guard beside Lightning's bars, loggers, callbacks and modes."""

import csv
import io
import re

import pytest
import rich
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from memguard import MemGuard, MemoryBatchSampler
from tests.toy import ROOMY, Toy, Utterances, events, fit, lengths, loader, pl, too_many, trainer

SIZES = lengths(32)
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Logging(Toy):
    def __init__(self):
        super().__init__(spike=too_many(3, "forward"))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), prog_bar=True, batch_size=len(batch["ids"]))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["ids"]))


def sampled(sizes=SIZES, **options):
    data = Utterances(sizes)
    return loader(sizes, batch_sampler=MemoryBatchSampler(data.frames, data.tokens, num_buckets=1, **options))


def before_notices(output):
    """What stands on each notice's line in front of it."""
    return [line.split("memguard: ")[0] for line in re.split("[\r\n]", ESCAPES.sub("", output)) if "memguard: " in line]


def test_notices_stay_off_a_tqdm_bars_line(tmp_path, capsys):
    fit(tmp_path, Logging(), loader(SIZES), callbacks=[pl.callbacks.TQDMProgressBar()], enable_progress_bar=True)
    output = capsys.readouterr().out
    assert "Epoch 0" in output
    assert set(before_notices(output)) == {""}


def test_notices_stay_off_a_rich_bars_line(tmp_path):
    terminal = io.StringIO()
    bar = pl.callbacks.RichProgressBar(console_kwargs={"file": terminal, "force_terminal": True, "width": 100})
    try:
        fit(tmp_path, Logging(), sampled(max_batch_size=8), callbacks=[bar], enable_progress_bar=True)
    finally:
        rich.reconfigure()
    assert "Epoch 0" in terminal.getvalue()
    assert set(before_notices(terminal.getvalue())) == {""}


def test_a_schedulers_log_gets_plain_whole_lines(tmp_path, capsys):
    fit(tmp_path, Logging(), loader(SIZES))
    output = capsys.readouterr().out
    assert not re.search("[\x1b\r]", output)
    assert re.search(r"^  Trained it whole, with .* on the host\. That took .* Saved \S+\.pt\.$", output, re.MULTILINE)


def test_tensorboard_and_csv_get_the_guards_figures_at_the_steps_of_the_loss(tmp_path):
    board, table = pl.loggers.TensorBoardLogger(tmp_path, "board"), pl.loggers.CSVLogger(tmp_path, "table")
    guard = MemGuard(memory_limit=ROOMY)
    fitter = trainer(tmp_path, guard, logger=[board, table], log_every_n_steps=2, max_epochs=2)
    fitter.fit(Logging(), loader(SIZES), loader(SIZES[:2]))

    scalars = EventAccumulator(board.log_dir).Reload().Scalars
    assert [event.step for event in scalars("memguard/splits")] == [event.step for event in scalars("loss")]
    assert [event.value for event in scalars("memguard/batch_size")] == [8] * 4
    with open(f"{table.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    steps = {key: [row["step"] for row in rows if row[key]] for key in ("loss", "memguard/splits", "val_loss")}
    assert steps == {"loss": list("1357"), "memguard/splits": list("1357"), "val_loss": list("37")}


def test_device_stats_are_logged_once_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(pl.callbacks.device_stats_monitor, "_PSUTIL_AVAILABLE", True)  # The figures are made up below.
    logger = pl.loggers.TensorBoardLogger(tmp_path)
    accelerator = pl.accelerators.CPUAccelerator()
    accelerator.get_device_stats = lambda device: {"used": 1}
    monitor = pl.callbacks.DeviceStatsMonitor(cpu_stats=True)
    options = {"accelerator": accelerator, "logger": logger, "log_every_n_steps": 1}
    guard = fit(tmp_path, Logging(), loader(SIZES), callbacks=[monitor], **options)
    logged = EventAccumulator(logger.log_dir).Reload().Scalars("DeviceStatsMonitor.on_train_batch_end/used")
    assert len(logged) == guard.stats.offloads == 4


def test_the_best_checkpoint_is_chosen_by_the_loss_of_rescued_batches(tmp_path):
    def best(model, *guards):
        saver = pl.callbacks.ModelCheckpoint(tmp_path / str(len(guards)), monitor="val_loss")
        fitter = trainer(tmp_path, saver, *guards, enable_checkpointing=True, max_epochs=2, num_sanity_val_steps=1)
        fitter.fit(model, loader(SIZES), loader(SIZES[:8]))
        return saver

    whole = Logging()
    whole.spike = None
    saver = best(Logging(), MemGuard(memory_limit=ROOMY))
    assert float(saver.best_model_score) == float(best(whole).best_model_score)
    assert "MemGuard" in torch.load(saver.best_model_path, weights_only=True)["callbacks"]


@pytest.mark.parametrize(("mode", "steps"), [({"fast_dev_run": True}, 1), ({"limit_train_batches": 3}, 3)])
def test_short_runs_with_a_sampler_that_has_no_length(tmp_path, mode, steps):
    guard = MemGuard(memory_limit=ROOMY)
    trainer(tmp_path, guard, **mode).fit(Logging(), sampled(), loader(SIZES[:2]))
    assert guard.stats.steps == steps


def test_several_validation_loaders_keep_their_own_metrics(tmp_path):
    whole, parts = Logging(), [loader(SIZES[:16]), loader(SIZES[16:])]
    whole.spike = None
    guard = MemGuard(memory_limit=ROOMY)
    found = trainer(tmp_path, guard).validate(Logging(), parts, verbose=False)
    expected = trainer(tmp_path).validate(whole, parts, verbose=False)
    assert guard.stats.offloads == 4
    assert found == expected


class TwoSources(Toy):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["read"]) + self.loss(batch["spoken"])


def test_batches_of_several_training_loaders_are_rescued_together(tmp_path):
    def train(model, limit):
        stats = fit(tmp_path, model, {"read": loader(SIZES), "spoken": loader(SIZES[::-1])}, limit).stats
        assert stats.offloads == 4 * bool(limit)
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    assert torch.equal(train(TwoSources(spike=too_many(3, "forward")), ROOMY), train(TwoSources(), None))


def test_several_training_loaders_of_different_sizes_keep_them_and_are_read(tmp_path, capsys):
    sources = {"read": sampled(max_batch_size=8), "spoken": loader(SIZES, 5)}
    fit(tmp_path, TwoSources(), sources, max_steps=3)
    assert "samplers keep their sizes" in capsys.readouterr().out
    assert [step["signature"] is not None for step in events(tmp_path, "step")] == [True] * 3


def test_on_a_device_that_it_cannot_measure_it_says_so_once_and_patches_no_loop(tmp_path, capsys):
    guard = MemGuard(memory_limit=ROOMY)
    fitter = trainer(tmp_path, guard, strategy=pl.strategies.SingleDeviceStrategy("meta"))
    for stage in ("fit", "test"):
        guard.setup(fitter, Toy(), stage)
    assert capsys.readouterr().out == "memguard: idle: it does not measure memory on meta.\n"
    assert "advance" not in vars(fitter.fit_loop.epoch_loop)
