import random
import re

import pytest
import torch

from memguard import MemGuard, MemoryBatchSampler, Signature, load_dump
from memguard.diagnostics.trends import Trends
from memguard.formats.runlog import StepRecord
from memguard.units import GIB
from tests import toy

KINDS = {"leak", "validation", "parameters", "held", "outside_allocator", "other_process"}
KINDS |= {"new_shape", "same_shape", "cache"}


class Run:
    """Steps on a GPU of 100 GiB. Sizes are in GiB, and last until they are changed."""

    def __init__(self, accumulation=1):
        self.now = {"static": 10, "kept": 0, "need": 50, "predicted": 50, "idle": 2, "outside": 1, "other": 0}
        self.now |= {"signature": Signature(16, 1000, 50), "is_resizing": False, "retries": 0, "offloaded": 0}
        self.trends = Trends(lambda: self.now["static"] * GIB, accumulation)
        self.findings, self.count, self.accumulation = [], 0, accumulation

    def steps(self, count, leak=0.0, **changes):
        now = self.now
        now.update(changes)
        for _ in range(count):
            now["kept"] += leak
            resting = now["static"] + now["kept"]
            sizes = {
                "resting": resting,
                "batch_peak": resting + now["need"],
                "optimizer_peak": resting + 5,
                "peak_reserved": resting + now["need"] + now["idle"],
                "predicted": resting + now["predicted"],
                "outside": now["outside"],
                "other_process": now["other"],
                "capacity": 100,
                "target": 85,
                "offloaded": now["offloaded"],
            }
            fields = {f"{name}_bytes": round(size * GIB) for name, size in sizes.items()}
            fields["retries"] = now["retries"]
            record = StepRecord(self.count, self.count // self.accumulation, now["signature"], **fields)
            self.findings += self.trends.add(record, is_resizing=now["is_resizing"])
            self.count += 1
        return self

    def validate(self):
        self.trends.note_validation()
        return self

    @property
    def kinds(self):
        return [finding.kind for finding in self.findings]


def steps_left(text):
    return int(re.search(r"In about (\d+) steps", text)[1])


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"kept": 8}, "held"),
        ({"static": 18}, "parameters"),
        ({"outside": 9}, "outside_allocator"),
        ({"other": 8}, "other_process"),
        ({"idle": 10}, "cache"),
        ({"need": 58, "predicted": 57, "signature": Signature(16, 1100, 60)}, "new_shape"),
        ({"need": 58, "signature": Signature(16, 1000, 90)}, "new_shape"),
        ({"need": 58, "signature": None}, "new_shape"),
        ({"need": 58, "predicted": 50.1}, "same_shape"),
        ({"need": 58, "signature": Signature(16, 1001, 50)}, "same_shape"),
    ],
)
def test_a_jump_is_told_once_with_its_size_and_step(change, kind, accumulation):
    run = Run(accumulation).steps(40).steps(100, **change)
    assert run.kinds == [kind]
    assert re.search(rf"by 8\.0 GiB (at|by) step {40 // accumulation}\b", run.findings[0].text)


def test_a_batch_smaller_than_an_earlier_one_is_no_new_shape_whatever_the_model_has_learned():
    run = Run().steps(40).steps(1, need=30, signature=Signature(16, 500, 50))
    assert run.steps(5, need=70, predicted=70, signature=Signature(16, 900, 50)).kinds == ["same_shape"]
    assert run.steps(5, need=80, predicted=80, signature=Signature(16, 990, 50)).kinds == ["same_shape"] * 2


def test_a_slightly_larger_batch_does_not_explain_a_far_larger_need():
    assert Run().steps(40).steps(5, need=80, predicted=80, signature=Signature(16, 1000, 51)).kinds == ["same_shape"]


def test_validation_is_blamed_only_for_what_comes_with_it():
    assert Run().steps(40).validate().steps(9, kept=8).kinds == ["validation"]
    assert Run().steps(40).validate().steps(1).steps(9, kept=8).kinds == ["held"]


@pytest.mark.parametrize(("name", "usual"), [("kept", 0), ("outside", 1), ("other", 0)])
def test_a_blip_is_no_jump(name, usual):
    assert Run().steps(40).steps(2, **{name: 20}).steps(40, **{name: usual}).kinds == []


def test_optimizer_state_that_comes_a_few_steps_late_is_no_jump():
    assert Run().steps(6).steps(40, static=30).kinds == []


def test_resizing_excuses_more_examples_but_not_far_longer_ones():
    run = Run().steps(40, is_resizing=True).steps(5, need=60, idle=9, signature=Signature(20, 1000, 50))
    assert run.kinds == []
    assert run.steps(5, need=70, signature=Signature(20, 1000, 200)).kinds == ["new_shape"]


def test_resizing_does_not_hide_a_cache_that_grows_while_batches_do_not():
    assert Run().steps(40, is_resizing=True).steps(5, idle=10).kinds == ["cache"]


@pytest.mark.parametrize("trouble", ["retries", "offloaded"])
def test_the_cache_that_is_mapped_after_a_retry_or_a_spill_is_no_news(trouble):
    run = Run().steps(40).steps(1, **{trouble: 1}).steps(5, **{trouble: 0}, idle=12)
    assert run.kinds == []
    assert run.steps(5, idle=22).kinds == ["cache"]


def test_unrelated_rises_are_no_leak():
    run = Run().steps(40).steps(20, kept=3).steps(500, kept=6).steps(20, kept=9)
    assert run.kinds == ["held"] * 3
    assert run.trends.leaked_bytes == 0


def test_keeping_the_latest_output_is_no_leak():
    run, rng = Run(), random.Random(0)
    for _ in range(3000):
        run.steps(1, kept=rng.uniform(2, 4))
    assert run.kinds == []


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("leak", [0.01, 0.3])
def test_a_leak_after_another_jump_is_told_ever_more_rarely_with_the_steps_left(leak, accumulation):
    run = Run(accumulation).steps(40).validate().steps(900, kept=8)
    while run.now["kept"] < 39:
        told = len(run.findings)
        run.steps(1, leak)
        for finding in run.findings[told:]:
            assert steps_left(finding.text) == pytest.approx((39 - run.now["kept"]) / leak / accumulation, abs=1.5)
    assert run.kinds[:3] == ["validation", "leak", "leak"]
    assert len(run.kinds) <= 5
    assert run.trends.leaked_bytes == pytest.approx(31 * GIB, rel=0.06)


def test_a_leak_at_each_validation():
    run = Run().steps(100)
    for kept in (3, 6, 9, 12):
        run.validate().steps(100, kept=kept)
    assert run.kinds == ["validation", "validation", "leak"]
    assert "at each validation" in run.findings[-1].text
    assert steps_left(run.findings[-1].text) == 1000


def test_a_jump_during_a_leak_keeps_its_own_cause():
    run = Run().steps(40).steps(40, 0.05)
    assert run.validate().steps(20, 0.05, kept=5).kinds == ["leak", "validation", "leak"]
    assert "51.2 MiB a step" in run.findings[-1].text


def test_what_is_cleared_at_every_epoch_is_told_in_the_first_alone():
    run = Run().steps(200, 0.02)
    first = run.kinds
    for _ in range(5):
        run.steps(200, 0.02, kept=0)
    assert run.kinds == first == ["leak", "leak"]
    assert run.steps(60, kept=0).trends.leaked_bytes == 0


class Validated(toy.Toy):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), batch_size=1)


def findings(folder):
    return [notice for notice in toy.events(folder, "notice") if notice["kind"] in KINDS]


@pytest.mark.parametrize(
    ("batching", "validates", "accumulation"),
    [("fixed", True, 3), ("max_frames", False, 3), ("max_frames", True, 1), ("grow", False, 1), ("grow", True, 3)],
)
def test_a_healthy_run_gets_no_warning(tmp_path, batching, validates, accumulation):
    sizes, options = toy.lengths(2000, tokens_a_frame=(0.1, 0.12)), {}
    if batching != "fixed":
        ceiling = 600 if batching == "max_frames" else None
        options["batch_sampler"] = MemoryBatchSampler(*zip(*sizes, strict=True), max_frames=ceiling, shuffle=True)
    guard = MemGuard(memory_limit="6MiB")
    trainer = toy.trainer(
        tmp_path,
        guard,
        max_steps=72 // accumulation,
        accumulate_grad_batches=accumulation,
        val_check_interval=10,
        num_sanity_val_steps=1,
        limit_val_batches=int(validates),
    )
    trainer.fit(Validated(optimizer="adam"), toy.loader(sizes, **options), toy.loader(sizes, 12))
    assert guard.stats.steps == 72
    assert findings(tmp_path) == []


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_real_leak_bites_when_it_was_said_to(tmp_path, accumulation):
    kept = []
    model = toy.Toy(spike=lambda batch: kept.append(torch.empty(20_000, dtype=torch.uint8)))
    data, guard = toy.loader([(60, 8)] * 2000), {"on_oom": "raise"}
    with pytest.raises(torch.OutOfMemoryError):
        toy.fit(tmp_path, model, data, "4MiB", guard, accumulate_grad_batches=accumulation)

    (dump,) = map(load_dump, toy.dumps(tmp_path))
    assert dump.diagnosis.cause == "leak"
    warnings = findings(tmp_path)
    assert {warning["kind"] for warning in warnings} == {"leak"}
    assert warnings[0]["step"] < dump.incident.step / 5
    for warning in warnings:
        assert warning["step"] + steps_left(warning["text"]) == pytest.approx(dump.incident.step, abs=3)


def test_unfreezing_is_told_as_new_parameters(tmp_path):
    class Thawing(toy.Toy):
        def on_train_batch_start(self, batch, batch_idx):
            self.block.requires_grad_(batch_idx >= 30)

    toy.fit(tmp_path, Thawing(width=256, optimizer="adam"), toy.loader([(20, 2)] * 80, 2), "8MiB")
    assert [notice["kind"] for notice in findings(tmp_path)] == ["same_shape", "parameters"]
