"""Options, measurements, and leaving things as they were."""

import copy
import csv
import pickle
import signal
from contextlib import nullcontext

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from memguard import MemGuard, MemGuardError, MemoryBatchSampler, Signature, signature_of, split_batch
from tests.deep import Deep
from tests.toy import (
    Toy,
    Utterances,
    allocate,
    assert_nothing_is_left,
    dumps,
    events,
    fit,
    lengths,
    loader,
    pl,
    too_many,
    trainer,
)

SIZES = lengths(32)
GIB = 2**30


@pytest.mark.parametrize(
    ("options", "field", "expected"),
    [
        *[({"memory_fraction": v}, "memory_fraction", 0.8) for v in (0.8, "0.8", "80%", " 80 % ", "8e-1")],
        ({"memory_fraction": 1}, "memory_fraction", 1.0),
        *[({"memory_limit": v}, "memory_limit", 24 * GIB) for v in ("24GiB", "24GB", "24 GiB", "24g", 24.0 * GIB)],
        *[({"memory_limit": v}, "memory_limit", int(31.75 * GIB)) for v in ("v100-32gb", "V100-32GB", "V100 32GB")],
        ({"memory_limit": "h100-80gb"}, "memory_limit", int(79.1 * GIB)),
        ({"max_dumps": 3.0}, "max_dumps", 3),
        ({"on_oom": "Raise"}, "on_oom", "raise"),
        ({"resume_data": "false"}, "resume_data", False),
        ({"adopt_sampler": True}, "adopt_sampler", "shrink"),
        ({"signature_fn": "memguard.signature_of"}, "signature_fn", signature_of),
        ({"split_fn": "memguard:split_batch"}, "split_fn", split_batch),
        ({"loss_reduction": "builtins.len"}, "loss_reduction", len),
    ],
)
def test_options_as_people_and_configs_write_them(options, field, expected):
    assert getattr(MemGuard(**options).options, field) == expected


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("memory_fraction", 80, 'Did you mean 0.8, or "80%"'),
        ("memory_fraction", 0, "above 0"),
        ("memory_fraction", float("nan"), "such as 0.8"),
        ("memory_fraction", True, "such as 0.8"),
        ("memory_limit", 24, 'did you mean "24GiB"'),
        ("memory_limit", "a100", "v100-32gb"),
        ("on_oom", "skip", "'split', 'raise'"),
        ("on_unfit", None, "'skip', 'raise'"),
        ("loss_reduction", "avg", "'token_mean'"),
        ("max_dumps", -1, "0 or more"),
        ("max_dump_bytes", "lots", "4GiB"),
        ("dump_contents", "all", "'metadata'"),
        ("dump_dir", "s3://bucket/run", "local or mounted"),
        ("allocator", "expandable", "'auto', 'keep'"),
        ("split_fn", "no.such.function", "cannot be imported"),
        ("signature_fn", 3, "Give a function"),
    ],
)
def test_a_wrong_option_names_its_value_and_the_accepted_ones(name, value, words):
    with pytest.raises(ValueError, match=words) as raised:
        MemGuard(**{name: value})
    assert f"{name}={value!r}" in str(raised.value)


def test_it_is_a_callback_of_both_packages():
    assert isinstance(MemGuard(), pytorch_lightning.Callback)
    assert isinstance(MemGuard(), lightning.pytorch.Callback)


def test_on_a_cpu_without_a_limit_it_says_once_that_it_is_idle(tmp_path, capsys):
    guard = MemGuard()
    for _ in range(2):
        trainer(tmp_path, guard).fit(Toy(), loader(SIZES))
    assert capsys.readouterr().out.count("idle") == 1
    assert guard.stats.steps == 0
    assert not (tmp_path / "memguard").exists()


def test_two_guards_are_refused(tmp_path):
    with pytest.raises((MemGuardError, RuntimeError), match="more than one"):
        trainer(tmp_path, MemGuard(), MemGuard()).fit(Toy(), loader(SIZES))


def test_the_table_has_each_signatures_peaks(tmp_path, capsys):
    sizes = [(100, 10)] * 8 + [(50, 10)] * 4 + [(100, 10)] * 4
    guard = fit(tmp_path, Toy(optimizer="adam"), loader(sizes, 4))
    short, long = guard.table()
    assert [(row.signature, row.steps) for row in (short, long)] == [
        (Signature(4, 50, 10), 1),
        (Signature(4, 100, 10), 3),
    ]
    joint_bytes = 4 * 50 * 10 * 32 * 4
    assert 2 * joint_bytes < long.peak_allocated_bytes - short.peak_allocated_bytes < 4 * joint_bytes
    assert 0 < long.optimizer_peak_bytes < short.peak_allocated_bytes
    assert long.peak_reserved_bytes >= long.peak_allocated_bytes == guard.stats.peak_allocated_bytes
    assert "4 steps, 0 OOMs" in capsys.readouterr().out


def test_both_peaks_are_the_gpus_and_leave_the_host_out(tmp_path):
    stats = fit(tmp_path, Toy(spike=too_many(3, "forward")), loader(SIZES[:8])).stats
    assert (stats.offloads, stats.peak_reserved_bytes, stats.peak_allocated_bytes) == (1, GIB, GIB)


def test_metrics_go_to_the_logger(tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path, name="logs")
    options = {"logger": logger, "log_every_n_steps": 1, "accumulate_grad_batches": 2}
    guard = fit(tmp_path, Toy(spike=too_many(3, "forward")), loader(SIZES), **options)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], row["memguard/effective_batch_size"]) for row in rows] == [("0", "16"), ("1", "16")]
    assert int(rows[-1]["memguard/ooms"]) == guard.stats.ooms > 0
    assert float(rows[-1]["memguard/peak_allocated_gib"]) == 1


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError, KeyboardInterrupt])
def test_every_patch_is_undone(tmp_path, error):
    def interrupt(*_):
        raise KeyboardInterrupt

    data = Utterances(SIZES)
    sampler = MemoryBatchSampler(data.frames, data.tokens, max_frames=600)
    model, guard = Deep(layers=6), MemGuard(memory_limit="1MiB", offload=error is not torch.OutOfMemoryError)
    if error is not None:
        model.network.decoder.register_forward_hook(interrupt if error is KeyboardInterrupt else lambda *_: allocate())
    fitter = trainer(tmp_path, guard)
    loop, estimate = fitter.fit_loop.epoch_loop, pl.Trainer.estimated_stepping_batches
    parts = [fitter, fitter.strategy, fitter.precision_plugin, loop, loop.automatic_optimization, loop.val_loop]
    parts += [fitter.fit_loop, fitter.fit_loop._data_source, loop._results, fitter.predict_loop, *model.modules()]
    handler = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises((error, SystemExit)) if error else nullcontext():
            fitter.fit(model, loader(SIZES, batch_sampler=sampler))
        assert error is KeyboardInterrupt or signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, handler)  # After Ctrl+C Lightning ignores it.
    assert error or guard.stats.recomputes > 0
    assert_nothing_is_left(*parts, *fitter.optimizers, torch.autograd.graph)
    assert pl.Trainer.estimated_stepping_batches is estimate
    assert not sampler.core.steering.is_on
    assert events(tmp_path, "end")[0]["failed"] is (error is not None)


def test_a_guard_can_be_copied_and_used_again(tmp_path):
    guard = fit(tmp_path, Toy(), loader(SIZES))
    for other in (copy.deepcopy(guard), pickle.loads(pickle.dumps(guard))):
        trainer(tmp_path, other).fit(Toy(), loader(SIZES))
        assert other.stats.steps == 8


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path, capsys):
    (tmp_path / "file").write_text("")
    model = Toy(spike=too_many(3, "forward"))
    fit(tmp_path, model, loader(SIZES), guard={"dump_dir": tmp_path / "file" / "dumps"})
    output = capsys.readouterr().out
    assert "could not write the dump" in output
    assert output.count("could not write the run log") == 1
    assert model.times_trained[:32].tolist() == [1] * 32
    assert dumps(tmp_path) == []
