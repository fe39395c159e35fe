"""A checkpoint counts a batch as trained exactly when its weights hold it, whenever it was saved."""

import random
import signal
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
import torch
from lhotse.dataset import IterableDatasetWrapper
from torch import nn
from torch.utils.data import DataLoader

from memguard import MemGuard, MemGuardError, MemoryBatchSampler, MemoryBucketingSampler
from tests.sampling.data import FromCuts, make_cuts
from tests.toy import ROOMY, Utterances, collate, loader, pl, trainer

#: Ten batches of four.
SIZES = [(5, 1)] * 40

HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_end",
    "on_train_epoch_end",
]
IN_THE_UPDATE = ["before_update", "mid_update", "after_update"]
POINTS = [*HOOKS, "training_step", "transfer", *IN_THE_UPDATE]


def data(kind="indices", loader_class=DataLoader, **options):
    if kind == "indices":
        sampler = MemoryBatchSampler([frames for frames, _ in SIZES], max_frames=20, shuffle=True)
        return loader_class(Utterances(SIZES), batch_sampler=sampler, collate_fn=collate, **options)
    sampler = MemoryBucketingSampler(make_cuts(SIZES), max_duration=0.21, shuffle=True)
    if kind == "cuts":
        return loader_class(FromCuts(SIZES), sampler=sampler, batch_size=None, **options)
    return loader_class(IterableDatasetWrapper(FromCuts(SIZES), sampler), batch_size=None, **options)


class StepByStep(torch.optim.Optimizer):
    """SGD that can be interrupted between one parameter and the next."""

    def __init__(self, parameters, reach):
        super().__init__(parameters, {})
        self.reach = reach

    def step(self, closure):
        loss = closure()
        for parameter, point in zip(self.param_groups[0]["params"], IN_THE_UPDATE, strict=False):
            self.reach(point)
            if parameter.grad is not None:
                parameter.data -= parameter.grad
        self.reach("after_update")
        return loss


class Counting(pl.LightningModule):
    """Each of its two weights holds how often every example has been trained."""

    def __init__(self, reach=lambda point: None):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(len(SIZES))) for _ in range(2))
        self.reach = reach

    def counts(self):
        assert torch.equal(self.first, self.second), "the weights are from the middle of an update"
        return set(self.first.round().int().tolist())

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.reach("transfer")
        return batch

    def training_step(self, batch, batch_idx):
        self.reach("training_step")
        rows = [int(row) for row in batch["ids"]]
        return -(self.first[rows] + self.second[rows]).sum() * self.trainer.accumulate_grad_batches

    def validation_step(self, batch, batch_idx):
        pass

    def on_train_batch_end(self, *_):
        counts = self.counts()
        assert max(counts) - min(counts) <= 1, "an example was trained again before all had their turn"

    def configure_optimizers(self):
        return StepByStep(self.parameters(), self.reach)


class Killed(Exception):
    pass


@contextmanager
def on_signal(handler):
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


class Interruption(pl.Callback):
    """On reaching ``point`` for the ``count``-th time it raises, saves, or signals. The job dies by the next batch."""

    def __init__(self, how, point, count):
        self.how, self.point, self.count = how, point, count
        self.has_happened, self.trainer, self.path = False, None, None

    def save(self):
        self.trainer.save_checkpoint(self.path)
        if self.how == "signal and exit":
            raise Killed

    def reach(self, point):
        if self.has_happened and point == "on_train_batch_start":
            raise Killed
        self.count -= point == self.point
        if self.count == 0 and not self.has_happened:
            self.has_happened = True
            if self.how == "exception":
                raise Killed
            self.save() if self.how == "save" else signal.raise_signal(signal.SIGUSR1)


for _hook in HOOKS:
    setattr(Interruption, _hook, lambda self, *_, hook=_hook, **__: self.reach(hook))


@dataclass
class Job:
    """One training, of which each run goes on from the latest checkpoint."""

    folder: object
    epochs: int = 2
    accumulate: int = 1
    validate_every: int | None = None
    make_data: object = data
    is_guard_first: bool = True
    checkpoint: object = None
    runs: int = 0

    def trainer(self, *callbacks):
        guard = MemGuard(memory_limit=ROOMY)
        return trainer(
            self.folder,
            *([guard, *callbacks] if self.is_guard_first else [*callbacks, guard]),
            max_epochs=self.epochs,
            accumulate_grad_batches=self.accumulate,
            val_check_interval=self.validate_every,
            enable_checkpointing=any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks),
        )

    def fit(self, fitter, model):
        validation = loader(SIZES[:1]) if self.validate_every else None
        fitter.fit(model, self.make_data(), validation, ckpt_path=self.checkpoint)
        return model

    def run(self, *callbacks):
        return self.fit(self.trainer(*callbacks), Counting())

    def interrupt(self, how, point, count):
        """Returns whether the run got as far as that point."""
        self.runs += 1
        interruption, path = Interruption(how, point, count), self.folder / f"run{self.runs}.ckpt"
        savers = [pl.callbacks.OnExceptionCheckpoint(self.folder, path.stem)] * (how == "exception")
        interruption.trainer, interruption.path = self.trainer(interruption, *savers), path
        # After an exception inside the update, nobody can tell what the weights hold. The guard may refuse to save.
        may_refuse = how == "exception" and point in IN_THE_UPDATE
        with on_signal(interruption.save), suppress(Killed, *[MemGuardError] * may_refuse):
            self.fit(interruption.trainer, Counting(interruption.reach))
        assert path.exists() == interruption.has_happened or may_refuse
        self.checkpoint = path if path.exists() else self.checkpoint
        return interruption.has_happened

    def assert_finishes_exactly(self):
        assert self.run().counts() == {self.epochs}


def test_a_checkpoint_at_a_validation_inside_an_accumulation(tmp_path):
    job = Job(tmp_path, epochs=1, accumulate=4, validate_every=3)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    assert job.run(saver).counts() == {1}
    job.checkpoint = tmp_path / "step=1.ckpt"
    job.assert_finishes_exactly()


def test_a_resume_after_an_exception_and_then_from_an_epochs_last_batch(tmp_path):
    job = Job(tmp_path)
    assert job.interrupt("exception", "on_before_backward", 3)
    job.run(pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=10))
    job.checkpoint = tmp_path / "step=10.ckpt"
    job.assert_finishes_exactly()


#: One for each part of the loop that an exception can leave.
RAISING_POINTS = ["transfer", "training_step", "on_train_batch_end", "on_validation_start", *IN_THE_UPDATE]


@pytest.mark.parametrize(
    ("how", "point"),
    [
        *(("signal", point) for point in POINTS),
        *(
            pytest.param("exception", point, marks=[] if point in RAISING_POINTS else pytest.mark.slow)
            for point in POINTS
        ),
    ],
)
def test_an_interruption_at_each_point_of_a_step(tmp_path, how, point):
    job = Job(tmp_path, accumulate=3, validate_every=4)
    assert job.interrupt(how, point, 1 if point == "on_train_epoch_end" else 2)
    job.assert_finishes_exactly()


@pytest.mark.parametrize("point", ["on_train_batch_start", "training_step", "on_train_batch_end"])
@pytest.mark.parametrize("count", [10, 20], ids=["first_epoch", "last_epoch"])
def test_a_signal_in_an_epochs_last_batch(tmp_path, point, count):
    job = Job(tmp_path, accumulate=4)
    assert job.interrupt("signal", point, count)
    job.assert_finishes_exactly()


@pytest.mark.parametrize("point", ["training_step", "mid_update"])
def test_a_signal_handler_that_saves_and_exits(tmp_path, point):
    job = Job(tmp_path, accumulate=3)
    assert job.interrupt("signal and exit", point, 2)
    job.assert_finishes_exactly()


def test_a_signal_at_any_line(tmp_path):
    """Signals come at random lines of the guard and of Lightning's loops, and each distinct checkpoint is resumed."""
    job, rng, paths = Job(tmp_path, accumulate=3), random.Random(0), []

    def save():
        paths.append(tmp_path / f"signal{len(paths)}.ckpt")
        fitter.save_checkpoint(paths[-1])

    def trace(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if not (module.startswith(("memguard.", "torch.optim.")) or ".loops." in module):
            return None
        if event == "line" and rng.random() < (0.01 if ".loops." in module else 0.001):
            signal.raise_signal(signal.SIGUSR1)
        return trace

    class Tracing(pl.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            step = 10 * trainer.current_epoch + batch_idx
            sys.settrace(trace if 4 <= step < 12 else previous)

    previous, fitter = sys.gettrace(), job.trainer(Tracing())
    try:
        with on_signal(save):
            assert job.fit(fitter, Counting()).counts() == {2}
    finally:
        sys.settrace(previous)
    saved = {path: torch.load(path, weights_only=True) for path in paths}
    distinct = {repr([state["state_dict"], state["loops"], state["callbacks"]]): path for path, state in saved.items()}
    assert len(distinct) >= 10
    for job.checkpoint in list(distinct.values())[:: len(distinct) // 20 + 1]:
        job.assert_finishes_exactly()


@pytest.mark.parametrize(("kind", "workers"), [("indices", 1), ("cuts", 0), ("wrapped", 0), ("wrapped", 1)])
def test_a_stateful_dataloader(tmp_path, kind, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    job = Job(tmp_path, accumulate=2, make_data=lambda: data(kind, stateful, num_workers=workers))
    for batches in (4, 8):
        assert job.interrupt("save", "on_train_batch_end", batches)
    job.assert_finishes_exactly()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))])
def test_any_sequence_of_interruptions(tmp_path, seed):
    rng = random.Random(seed)
    kind = rng.choice(["indices", "cuts", "wrapped"])
    job = Job(tmp_path, rng.choice([2, 3]), rng.choice([2, 3, 4]), rng.choice([None, 3, 5]), lambda: data(kind))
    for _ in range(5):
        how, point = rng.choice(["exception", "signal", "save"]), rng.choice(POINTS)
        count = 1 if "epoch" in point else rng.randint(1, 8 if "batch" in point or "backward" in point else 3)
        job.is_guard_first = rng.random() < 0.5
        print(job, how, point, count, "reached" if job.interrupt(how, point, count) else "not reached")
    assert job.checkpoint
    job.assert_finishes_exactly()


class SkipsAnUpdate(Counting):
    """As a GradScaler does, with no call of the optimizer."""

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure() if self.global_step == 2 else optimizer.step(closure)


class FetchesAndSkips(SkipsAnUpdate):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("model_class", [SkipsAnUpdate, FetchesAndSkips])
def test_the_batch_of_a_skipped_update_is_not_given_again(tmp_path, model_class):
    job = Job(tmp_path, epochs=1)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = job.fit(job.trainer(saver), model_class())
    assert whole.first.sum() == len(SIZES) - 4
    job.checkpoint = tmp_path / "step=3.ckpt"
    assert torch.equal(job.fit(job.trainer(), Counting()).first, whole.first)
