"""What the guard does about each kind of failure in a training step."""

import stat

import pytest
import torch

from memguard import MemGuard, MemGuardError, Signature, is_oom, load_dump
from tests.toy import (
    ROOMY,
    Toy,
    dumps,
    fit,
    gradient_error,
    lengths,
    loader,
    pl,
    too_many,
    trainer,
    what_training_left,
)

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
    assert (guard.stats.steps, guard.stats.ooms, guard.stats.offloads) == (4, 1, 1)
    output = capsys.readouterr().out
    assert f"memguard: ran out of memory in backward at step 1 ({dump.signature})." in output
    assert "Trained it whole" in output
    assert str(path) in output
    assert "warning" not in output


def test_a_batch_that_is_predicted_not_to_fit_is_dumped_and_is_no_oom(tmp_path):
    sizes = [(100, 12)] * 40
    batches = [range(2), range(2, 5), range(5, 9), range(9, 11), range(11, 40)]
    model, reference = Toy(), Toy()
    guard = fit(tmp_path, model, loader(sizes, batch_sampler=batches), limit="4MiB")
    trainer(tmp_path).fit(reference, loader(sizes, batch_sampler=batches))
    assert (guard.stats.ooms, guard.stats.offloads, len(dumps(tmp_path))) == (0, 1, 1)
    assert gradient_error(model, reference) == 0


def test_a_batch_between_the_fraction_and_the_card_is_left_alone(tmp_path):
    data = loader([(100, 12)] * 40)
    peak_bytes = fit(tmp_path, Toy(), data).stats.peak_allocated_bytes
    stats = fit(tmp_path, Toy(), data, limit=int(peak_bytes / 0.97)).stats
    assert (stats.offloads, stats.recomputes, stats.splits) == (0, 0, 0)


@pytest.mark.parametrize(("place", "phase"), [("forward", "forward"), ("middle", "backward")])
def test_on_oom_raise_dumps_and_raises_the_original(tmp_path, place, phase):
    guard = MemGuard(memory_limit=ROOMY, on_oom="raise")
    with pytest.raises(torch.OutOfMemoryError, match="CPU meter out of memory") as raised:
        trainer(tmp_path, guard).fit(Toy(spike=too_many(3, place)), loader(SIZES))
    assert not isinstance(raised.value, MemGuardError)
    assert [load_dump(path).incident.phase for path in dumps(tmp_path)] == [phase]
    assert (guard.stats.ooms, guard.stats.offloads) == (1, 0)


@pytest.mark.parametrize(("batch_size", "accumulate"), [(4, 3), (1, 1)])
def test_an_outlier_that_the_host_can_hold_is_trained_and_named(tmp_path, batch_size, accumulate):
    model, reference, data = Toy("token_mean"), Toy("token_mean"), loader(with_outlier(size=(60, 500))[:24], batch_size)
    guard = fit(tmp_path, model, data, limit="8MiB", accumulate_grad_batches=accumulate)
    trainer(tmp_path, accumulate_grad_batches=accumulate).fit(reference, data)
    assert what_training_left(model) == what_training_left(reference)
    assert (guard.stats.offloads, guard.stats.skipped_examples) == (1, 0)
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.diagnosis.cause, dump.diagnosis.culprits) == ("outlier", (19 % batch_size,))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"offload": False}, "offload=False"), ({"max_offload_bytes": "1MiB"}, "Raise max_offload_bytes")],
)
def test_a_batch_that_gpu_and_host_cannot_hold_stops_the_run(tmp_path, capsys, options, remedy):
    model, guard = Toy(), MemGuard(memory_limit="1MiB", **options)
    with pytest.raises(torch.OutOfMemoryError):
        trainer(tmp_path, guard).fit(model, loader([(100, 12)] * 16))
    assert (guard.stats.skipped_examples, guard.stats.steps, model.gradients) == (0, 0, [])
    (path,) = dumps(tmp_path)
    output = capsys.readouterr().out
    assert [words for words in (remedy, str(path), load_dump(path).diagnosis.remedy) if words not in output] == []


def test_an_oom_hidden_behind_another_error_is_recovered(tmp_path):
    class Hiding(Toy):
        def loss(self, batch):
            try:
                return super().loss(batch)
            except torch.OutOfMemoryError:
                pass
            raise RuntimeError(f"the loss failed on {batch['ids']}")

    model = Hiding(spike=too_many(3, "forward"))
    assert fit(tmp_path, model, loader(SIZES)).stats.offloads == 4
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
        ("NCCL error. Last error: Failed to CUDA calloc 4194304 bytes", "outside_allocator", "Stopped"),
        ("CUDA out of memory. Tried to allocate 17179869183.50 GiB", "unknown", "nothing is learned"),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", "unknown", "the GPU was not full"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes", "host", "RAM"),
    ],
)
def test_what_more_memory_would_not_cure_stops_the_run(tmp_path, capsys, message, cause, words):
    model = raising(RuntimeError(message))
    with pytest.raises(RuntimeError, match=message[:20]):
        fit(tmp_path, model, loader(SIZES))
    assert model.attempts == 1
    assert [load_dump(path).diagnosis.cause for path in dumps(tmp_path)] == [cause]
    assert words in capsys.readouterr().out


def test_a_library_error_on_a_full_card_is_an_oom(tmp_path):
    class Fourier(Toy):
        def loss(self, batch):
            held = torch.empty(int(9.4 * 2**20), dtype=torch.uint8)
            raise RuntimeError(f"cuFFT error: CUFFT_INTERNAL_ERROR ({held.ndim})")

    with pytest.raises(RuntimeError, match="cuFFT") as raised:
        fit(tmp_path, Fourier(), loader(SIZES), limit="10MiB")
    assert is_oom(raised.value)
    assert [load_dump(path).incident.error.kind for path in dumps(tmp_path)] == ["oom"]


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
    fitter = trainer(tmp_path, MemGuard(memory_limit=ROOMY, offload=False), rescue, enable_checkpointing=True)
    with pytest.raises(torch.OutOfMemoryError, match="CPU meter"):
        fitter.fit(Model(), loader(SIZES))
    (dump,) = map(load_dump, dumps(tmp_path))
    assert (dump.incident.phase, dump.diagnosis.cause) == ("optimizer", "static")
    assert "No checkpoint is saved" in capsys.readouterr().out
    with pytest.raises(MemGuardError, match="half-way"):
        fitter.save_checkpoint(tmp_path / "by-hand.ckpt")
    assert not list(tmp_path.rglob("*.ckpt"))
    assert "on_exception" not in vars(rescue)
