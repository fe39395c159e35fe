"""What the guard does about each kind of failure in a training step."""

import stat

import pytest
import torch

from memguard import MemGuard, MemGuardError, Signature, is_oom, load_dump
from tests.toy import ROOMY, Toy, dumps, events, fit, gradient_error, lengths, loader, pl, too_many, trainer

SIZES = lengths(32)


def with_outlier(row=19, size=(60, 900)):
    return [size if index == row else sizes for index, sizes in enumerate(SIZES)]


def raising(error, at=2):
    class Raising(Toy):
        attempts = 0

        def training_step(self, batch, batch_idx):
            if batch_idx == at:
                self.attempts += 1
                raise error
            return self.loss(batch)

    return Raising()


def test_the_dump_and_the_notice(tmp_path, capsys):
    guard = fit(
        tmp_path, Toy(spike=lambda batch: too_many(4, "middle")(batch) if "9" in batch["ids"] else None), loader(SIZES)
    )
    (path,) = dumps(tmp_path)
    dump, batch = load_dump(path), list(loader(SIZES))[1]
    assert path.name == "oom-step1-rank0.pt"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert dump.signature == Signature(8, *map(max, zip(*SIZES[8:16], strict=True)))
    assert (dump.incident.phase, dump.incident.step, dump.incident.examples[1].id) == ("backward", 1, "9")
    assert "in backward" in dump.incident.error.traceback
    assert dump.batch["ids"] == batch.pop("ids")
    torch.testing.assert_close({key: dump.batch[key] for key in batch}, batch)
    assert Toy().training_step(dump.batch, 0).isfinite()
    assert (guard.stats.steps, guard.stats.ooms, guard.stats.splits) == (4, 1, 1)
    output = capsys.readouterr().out
    assert f"memguard: ran out of memory in backward at step 1 ({dump.signature})." in output
    assert "Trained all 8 in" in output
    assert str(path) in output
    assert "warning" not in output  # Its splits are exact.


def test_a_batch_predicted_not_to_fit_is_split_before_it_fails(tmp_path):
    sizes = [(100, 12)] * 40
    batches = [range(2), range(2, 5), range(5, 9), range(9, 11), range(11, 40)]
    model, reference = Toy(), Toy()
    guard = fit(tmp_path, model, loader(sizes, batch_sampler=batches), limit="4MiB")
    trainer(tmp_path).fit(reference, loader(sizes, batch_sampler=batches))
    assert (guard.stats.ooms, guard.stats.splits, dumps(tmp_path)) == (0, 1, [])
    assert guard.stats.peak_allocated_bytes <= 0.85 * 4 * 2**20
    assert gradient_error(model, reference) < 1e-5


def test_a_batch_between_the_fraction_and_the_card_runs_whole(tmp_path):
    data = loader([(100, 12)] * 40)
    peak_bytes = fit(tmp_path, Toy(), data).stats.peak_allocated_bytes
    assert fit(tmp_path, Toy(), data, limit=int(peak_bytes / 0.97)).stats.splits == 0


@pytest.mark.parametrize(("place", "phase"), [("forward", "forward"), ("middle", "backward")])
def test_on_oom_raise_dumps_and_raises_the_original(tmp_path, place, phase):
    guard = MemGuard(memory_limit=ROOMY, on_oom="raise")
    with pytest.raises(torch.OutOfMemoryError, match="CPU meter out of memory") as raised:
        trainer(tmp_path, guard).fit(Toy(spike=too_many(3, place)), loader(SIZES))
    assert not isinstance(raised.value, MemGuardError)
    assert [load_dump(path).incident.phase for path in dumps(tmp_path)] == [phase]
    assert (guard.stats.ooms, guard.stats.splits) == (1, 0)


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("reduction", ["mean", "token_mean", "sum"])
def test_an_unfit_example_is_skipped_and_the_rest_trains_as_if_it_were_absent(tmp_path, capsys, accumulate, reduction):
    model, reference = Toy(reduction), Toy(reduction)
    guard = fit(tmp_path, model, loader(with_outlier()), limit="10MiB", accumulate_grad_batches=accumulate)
    batches = [[row for row in range(start, start + 8) if row != 19] for start in range(0, 32, 8)]
    trainer(tmp_path, accumulate_grad_batches=accumulate).fit(reference, loader(SIZES, batch_sampler=batches))

    assert gradient_error(model, reference) < 1e-5
    assert (guard.stats.skipped_examples, guard.skipped_ids) == (1, ["19"])
    assert events(tmp_path, "skip")[0]["examples"] == [{"id": "19", "frames": 60, "tokens": 900}]
    dump = load_dump(dumps(tmp_path)[0])
    assert (dump.diagnosis.cause, dump.diagnosis.culprits, dump.incident.failed_alone) == ("outlier", (3,), (3,))
    assert "Skipped example 3 (id 19). Trained the other 7" in capsys.readouterr().out


def test_an_example_that_fails_alone_in_backward_leaves_no_trace(tmp_path):
    model = Toy("token_mean", spike=lambda batch: ("late", 2**31) if "19" in batch["ids"] else None)
    fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=4)
    batches, reference = [[row for row in range(s, s + 8) if row != 19] for s in range(0, 32, 8)], Toy("token_mean")
    trainer(tmp_path, accumulate_grad_batches=4).fit(reference, loader(SIZES, batch_sampler=batches))
    assert gradient_error(model, reference) < 1e-5


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_of_one_unfit_example(tmp_path, accumulate):
    model = Toy()
    guard = fit(tmp_path, model, loader(with_outlier(), 1), limit="10MiB", accumulate_grad_batches=accumulate)
    assert model.times_trained[:32].tolist() == [int(row != 19) for row in range(32)]
    assert guard.stats.skipped_examples == 1


def test_on_unfit_raise_names_the_example(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match=r"id 19.*fails even alone"):
        fit(tmp_path, Toy(), loader(with_outlier()), limit="10MiB", guard={"on_unfit": "raise"})
    assert load_dump(dumps(tmp_path)[0]).incident.failed_alone == (3,)


def test_too_many_skips_stop_the_run(tmp_path):
    sizes = [(60, 900) if index % 8 == 3 else size for index, size in enumerate(SIZES)]
    with pytest.raises(MemGuardError, match=r"3 of 24 examples.*max_skipped_fraction=0.02"):
        fit(tmp_path, Toy(), loader(sizes), limit="10MiB", guard={"max_skipped_fraction": 0.02})


def test_ordinary_examples_that_fail_alone_stop_the_run(tmp_path):
    guard = MemGuard(memory_limit="200KiB")
    with pytest.raises(MemGuardError, match="cause: static"):
        trainer(tmp_path, guard).fit(Toy(), loader([(100, 12)] * 16))
    assert (guard.stats.skipped_examples, guard.stats.steps) == (0, 0)
    assert load_dump(dumps(tmp_path)[0]).diagnosis.cause == "static"


def test_an_oom_hidden_behind_another_error_is_recovered(tmp_path):
    class Hiding(Toy):
        def loss(self, batch):
            try:
                return super().loss(batch)
            except torch.OutOfMemoryError:
                pass
            raise RuntimeError(f"the loss failed on {batch['ids']}")

    model = Hiding(spike=too_many(3, "forward"))
    assert fit(tmp_path, model, loader(SIZES)).stats.splits == 4
    assert model.times_trained[:32].tolist() == [1] * 32
    with pytest.raises(RuntimeError, match="the loss failed") as raised:
        fit(tmp_path, model, loader(SIZES), guard={"on_oom": "raise"})
    assert is_oom(raised.value)


@pytest.mark.parametrize("error", [RuntimeError("shapes do not match"), ValueError("CUDA out of memory, they said")])
def test_other_errors_pass_untouched(tmp_path, error):
    model = raising(error)
    with pytest.raises(type(error)) as raised:
        fit(tmp_path, model, loader(SIZES))
    assert (raised.value, model.attempts, dumps(tmp_path)) == (error, 1, [])


@pytest.mark.parametrize(
    ("message", "cause", "words"),
    [
        ("CUDA error: the launch timed out and was terminated", "not_oom", "no memory problem"),
        ("CUDA error: an illegal memory access was encountered", "not_oom", "no memory problem"),
        ("NCCL error. Last error: Failed to CUDA calloc 4194304 bytes", "outside_allocator", "Not tried again"),
        ("CUDA out of memory. Tried to allocate 17179869183.50 GiB", "unknown", "nothing is learned"),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", "unknown", "the GPU was not full"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes", "host", "RAM"),
    ],
)
def test_what_must_not_be_tried_again(tmp_path, capsys, message, cause, words):
    model = raising(RuntimeError(message))
    with pytest.raises(RuntimeError, match=message[:20]):
        fit(tmp_path, model, loader(SIZES))
    assert model.attempts == 1
    assert [load_dump(path).diagnosis.cause for path in dumps(tmp_path)] == [cause]
    assert words in capsys.readouterr().out


def test_a_library_error_on_a_full_card_is_an_oom(tmp_path):
    class Fourier(Toy):
        def loss(self, batch):
            if len(batch["ids"]) > 4:
                held = torch.empty(int(9.4 * 2**20), dtype=torch.uint8)
                raise RuntimeError(f"cuFFT error: CUFFT_INTERNAL_ERROR ({held.ndim})")
            return super().loss(batch)

    model = Fourier()
    fit(tmp_path, model, loader(SIZES), limit="10MiB")
    assert model.times_trained[:32].tolist() == [1] * 32


def test_an_oom_while_moving_the_batch(tmp_path, capsys):
    class Moving(Toy):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {**batch, "features": batch["features"].repeat(1, 1, 5000)}

    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, Moving(), loader(SIZES), limit="10MiB")
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.incident.phase, dump.batch["features"].shape[2]) == ("transfer", 8)
    assert "could not even be moved" in capsys.readouterr().out


def test_an_oom_in_a_hook_is_explained(tmp_path):
    class Hooked(Toy):
        def on_train_batch_end(self, *_):
            torch.empty(2**31, dtype=torch.uint8)

    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, Hooked(), loader(SIZES))
    assert [load_dump(path).incident.phase for path in dumps(tmp_path)] == ["outside a step"]


class Wide(Toy):
    """Its weights dwarf its batches."""

    def __init__(self, foreach):
        super().__init__()
        self.foreach = foreach
        self.ballast = torch.nn.ParameterList(torch.ones(2**16) for _ in range(16))

    def loss(self, batch):
        return super().loss(batch) + sum(row.square().mean() for row in self.ballast)

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), foreach=self.foreach)


def test_an_optimizer_step_that_would_not_fit_is_made_lean(tmp_path, capsys):
    model, reference, data = Wide(foreach=True), Wide(foreach=True), loader([(20, 2)] * 8, 2)
    assert fit(tmp_path, reference, data).stats.peak_allocated_bytes > 20 * 2**20
    assert "foreach=False" not in capsys.readouterr().out
    assert fit(tmp_path, model, data, limit="18MiB").stats.ooms == 0
    assert "foreach=False" in capsys.readouterr().out
    assert model.optimizers().param_groups[0]["foreach"] is True
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.filterwarnings("ignore:.*ckpt_path")
def test_an_oom_in_the_optimizer_saves_no_half_updated_weights(tmp_path, capsys):
    class Greedy(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            torch.empty(2**31, dtype=torch.uint8)

    class Model(Toy):
        def configure_optimizers(self):
            return Greedy(self.parameters(), lr=0.1)

    rescue = pl.callbacks.OnExceptionCheckpoint(tmp_path)
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY), rescue, enable_checkpointing=True)
    with pytest.raises(torch.OutOfMemoryError, match="CPU meter"):
        fitter.fit(Model(), loader(SIZES))
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.incident.phase, dump.diagnosis.cause) == ("optimizer", "static")
    assert "No checkpoint is saved" in capsys.readouterr().out
    with pytest.raises(MemGuardError, match="half-way"):
        fitter.save_checkpoint(tmp_path / "by-hand.ckpt")
    assert not list(tmp_path.rglob("*.ckpt"))
    assert "on_exception" not in vars(rescue)


class Manual(Toy):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Fetching(Toy):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class OwnBackward(pl.strategies.SingleDeviceStrategy):
    """As DeepSpeed's has."""

    def backward(self, *args, **kwargs):
        return super().backward(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize(
    ("model_class", "strategy", "words"),
    [(Manual, None, "manual optimization"), (Fetching, None, "dataloader_iter"), (Toy, OwnBackward, "OwnBackward")],
)
@pytest.mark.parametrize(("offload", "notice"), [("auto", "are offloaded ahead"), (False, "recovery is off")])
def test_a_step_that_cannot_be_run_again_is_measured_and_dumped(
    tmp_path, capsys, model_class, strategy, words, offload, notice
):
    model = model_class(spike=lambda batch: ("middle", 2**31) if "20" in batch["ids"] else None)
    guard = MemGuard(memory_limit=ROOMY, offload=offload)
    with pytest.raises(torch.OutOfMemoryError, match="CPU meter"):
        trainer(tmp_path, guard, strategy=strategy() if strategy else "auto").fit(model, loader(SIZES))
    output = capsys.readouterr().out
    assert output.count(notice) == 1
    assert words in output
    assert [row.signature.batch_size for row in guard.table()] == [8, 8]
    assert min(row.peak_allocated_bytes for row in guard.table()) > 2**20
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.incident.phase, dump.batch["ids"][0]) == ("backward", "16")


def test_lbfgs_calls_its_closure_many_times(tmp_path):
    class Second(Toy):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    model, reference = Second(spike=too_many(3, "middle")), Second()
    fit(tmp_path, model, loader(SIZES[:16]))
    trainer(tmp_path).fit(reference, loader(SIZES[:16]))
    assert gradient_error(model, reference) < 1e-3
