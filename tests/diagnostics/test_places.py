"""The place where memory ran out is read from real tracebacks, and decides the remedy in a log and in the guard."""

import io
import traceback as tracebacks
from dataclasses import replace

import pytest
import torch
from rich.console import Console
from rich.traceback import Traceback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from memguard.diagnostics.diagnosis import diagnose
from tests.diagnostics.messages import HOST, oom
from tests.diagnostics.test_diagnosis import incident
from tests.diagnostics.test_logs import read
from tests.toy import Toy, lengths, loader, pl, trainer


class Full(TorchDispatchMode):
    def __torch_dispatch__(self, *_, **__):
        raise torch.OutOfMemoryError(oom())


def load(_):
    file = io.BytesIO()
    torch.save(torch.ones(3), file)
    with Full():
        torch.load(io.BytesIO(file.getvalue()))


def update(_):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad, optimizer = torch.ones(3), torch.optim.Adam([weight])
    with Full():
        optimizer.step()


def move(_):
    model = torch.nn.Linear(2, 2)
    with Full():
        model.double()


def collate(_):
    batches = iter(DataLoader([torch.ones(3)]))
    with Full():
        next(batches)


def compute(_):
    import torchmetrics

    metric = torchmetrics.CatMetric()
    metric.update(torch.ones(3))
    with Full():
        metric.compute()


def compute_own(_):
    import torchmetrics

    class ErrorRate(torchmetrics.Metric):
        def update(self):
            pass

        def compute(self):
            raise torch.OutOfMemoryError(oom())

    (metric := ErrorRate()).update()
    metric.compute()


def in_a_callback(folder):
    class Averager(pl.Callback):
        def on_train_batch_end(self, *_):
            raise torch.OutOfMemoryError(oom())

    trainer(folder, Averager()).fit(Toy(), loader(lengths(8)))


def in_a_step(folder):
    class Failing(Toy):
        def training_step(self, *_):
            raise torch.OutOfMemoryError(oom())

    trainer(folder).fit(Failing(), loader(lengths(8)))


@pytest.mark.parametrize(
    ("work", "where", "remedy"),
    [
        (load, "while a checkpoint was loaded", "map_location"),
        (update, "the optimizer's step", "fused=True"),
        (move, "while the model was built or moved", "16 bits"),
        (collate, "in the DataLoader", "on the CPU"),
        (compute, "while a metric was computed", "compute_on_cpu"),
        (compute_own, "while a metric was computed", "compute_on_cpu"),
        (in_a_callback, "on_train_batch_end", "that code"),
        (in_a_step, None, "batch"),
    ],
)
def test_the_place_of_a_real_traceback(tmp_path, work, where, remedy):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        work(tmp_path)
    error, drawn = raised.value, [io.StringIO() for _ in range(4)]
    for file, width in zip(drawn, (200, 120, 80, 70), strict=True):  # The narrow ones fold their paths.
        Console(file=file, width=200).print(Traceback.from_exception(type(error), error, raised.tb, width=width))
    text, case = "".join(tracebacks.format_exception(error)), incident(history=())
    found = [logged.diagnosis for log in (text, *(file.getvalue() for file in drawn)) for logged in read(log)]
    found.append(diagnose(replace(case, error=replace(case.error, traceback=text))))
    assert len(found) == 6
    for diagnosis in found:
        assert where in diagnosis.evidence if where else "It happened" not in diagnosis.evidence
        assert remedy in diagnosis.remedy


def logged(*frames, error):
    lines = "".join(f'  File "{path}", line 7, in {name}\n    {source}\n' for path, name, source in frames)
    (found,) = read(f"Traceback (most recent call last):\n{lines}RuntimeError: {error}\n")
    return found.diagnosis


WORKER = "torch/utils/data/_utils/worker.py", "_worker_loop", "data = fetcher.fetch(index)"
SAVE = "trainer.py", "save_checkpoint", "state = self.model.state_dict()"


@pytest.mark.parametrize(
    ("frames", "error", "remedy"),
    [
        ([("hooks.py", "on_train_epoch_end", "trainer.save_checkpoint(path)"), SAVE], oom(), "sharded checkpoint"),
        ([(r"C:\torch\utils\data\_utils\pin_memory.py", "pin_memory", "")], "CUDA error: out of memory", "pin_memory"),
        ([("train.py", "main", "x = batch['audio'].to(device)")], oom(), "Move only"),
        (
            [("train.py", "main", "loss = model(batch.to(device))"), ("m.py", "forward", "y = f(x)")],
            oom(),
            "batch size",
        ),
        (
            [("m.py", "forward", "y = self.predict(y)"), ("m.py", "predict", "y = torch.cat([s, y])")],
            oom(),
            "batch size",
        ),
        ([("train.py", "resume", "saved = torch.load(path)")], oom(allocated=10), "map_location"),
        ([WORKER, ("data.py", "__getitem__", "return torch.load(path)")], HOST, "fewer DataLoader workers"),
        ([("train.py", "compute_metrics", "return wer(a, b)")], HOST, "in parts"),
        ([("m.py", "forward", "mask = torch.ones(n, n)")], HOST, "shorter examples"),
    ],
)
def test_the_remedy_of_a_place(frames, error, remedy):
    found = logged(*frames, error=error).remedy
    assert remedy in found
    assert ("workers" in found) == (WORKER in frames)


def test_an_earlier_errors_traceback_is_not_this_ones():
    earlier = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    torch.load(path)\nKeyError: 3\n'
    for between in ("", "step 1\n"):
        (found,) = read(f"{earlier}{between}Skipping a batch: {oom()}\n")
        assert "checkpoint" not in found.diagnosis.evidence
