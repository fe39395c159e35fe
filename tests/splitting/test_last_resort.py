"""A batch that GPU and host cannot hold is split if that is exact, else loses its one outlier, else stops the run."""

import pytest
import torch

from memguard import Guard, MemGuardError, load_dump
from tests.deep import Deep, assert_same_weights
from tests.deep import train as fit
from tests.splitting.parts import KEEP, same_updates, small, train
from tests.splitting.test_lightning import Manual
from tests.toy import dumps, events, lengths, loader

TIGHT = {"max_offload_bytes": "1MiB", "recompute": False}
USUAL = lengths(6 * 8, frames=(20, 50))


def after_usual_batches(last, *, without=None):
    rows = [*torch.arange(48).view(6, 8).tolist(), [48 + row for row in range(len(last)) if row != without]]
    return loader([*USUAL, *last], batch_sampler=rows)


MANY, OUTLIER = lengths(96, 1, frames=(20, 50)), [*USUAL[:3], (300, 9), *USUAL[3:7]]


def test_it_is_split_after_a_check_of_all_its_rows(tmp_path):
    run = same_updates(tmp_path, small, list(after_usual_batches(MANY)), **TIGHT)
    assert (run.stats.splits, run.stats.skipped_examples, run.counts[:6], run.trials[:6]) == (1, 0, [1] * 6, [0] * 6)
    assert load_dump(*dumps(tmp_path)).signature.batch_size == 96


def test_an_outlier_that_fits_alone_is_kept_if_a_split_is_exact(tmp_path):
    run = same_updates(tmp_path, small, list(after_usual_batches(OUTLIER)), **TIGHT)
    assert (run.stats.splits, run.stats.skipped_examples) == (1, 0)


@pytest.mark.parametrize(
    "make", [lambda: Deep(layers=3, batch_norm=True), lambda: Deep("contrastive", layers=3), Manual]
)
def test_otherwise_the_batch_runs_without_it(tmp_path, capsys, make):
    reference, model = make(), make()
    fit(tmp_path, reference, None, data=after_usual_batches(OUTLIER, without=3))
    stats = fit(tmp_path, model, "1MiB", TIGHT, after_usual_batches(OUTLIER))
    assert_same_weights(model, reference, to_the_bit=True)
    assert (stats.splits, stats.skipped_examples, stats.examples, len(events(tmp_path, "skip"))) == (0, 1, 55, 1)
    assert "Left out example 3 (id 51)" in capsys.readouterr().out
    assert "51" in load_dump(*dumps(tmp_path)).batch["ids"]


@pytest.mark.parametrize(
    ("make", "accumulation"), [(lambda: Deep(layers=3), 1), (lambda: Deep(layers=3), 7), (Manual, 1)]
)
def test_an_outlier_in_a_batch_of_its_own_leaves_no_step(tmp_path, make, accumulation):
    reference, model = make(), make()
    fit(tmp_path, reference, None, data=loader(USUAL), accumulate_grad_batches=accumulation)
    stats = fit(tmp_path, model, "1MiB", TIGHT, after_usual_batches([(3000, 9)]), accumulate_grad_batches=accumulation)
    assert_same_weights(model, reference, to_the_bit=True)
    assert (stats.skipped_examples, stats.examples) == (1, 48)


@pytest.mark.parametrize(("rows", "tokens"), [(8, 900), (1, 4000)])
def test_an_example_that_fits_is_left_alone_though_no_earlier_batch_told_tokens_from_frames(tmp_path, rows, tokens):
    class Ctc(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["features"]).tanh().square().mean()

    sizes = [(20 * each, each) for each in (1, 2, 3, 4, 5, 6) * 4]
    data = list(loader([*sizes, (40, tokens)], batch_sampler=[*([row] * 8 for row in range(24)), [24] * rows]))
    model = Ctc(data[0]["features"].shape[-1], 32)
    with Guard(model, memory_limit="2MiB", dump_dir=tmp_path / "memguard", **TIGHT) as guard:
        losses = [guard.backward(batch, model).loss for batch in data]
    assert events(tmp_path, "step")[-1]["predicted_bytes"] > 4 * 2**20
    assert losses[-1] == model(data[-1])
    assert (guard.stats.skipped_examples, guard.stats.splits, guard.stats.ooms) == (0, 0, 0)


def test_a_scaler_can_step_after_such_a_batch(tmp_path):
    optimizer, scaler = torch.optim.SGD((model := small()).parameters(), lr=0.01), torch.amp.GradScaler("cpu")
    options = {"backward": lambda loss: scaler.scale(loss).backward(), "dump_dir": tmp_path, **TIGHT}
    with Guard(model, optimizer, memory_limit="1MiB", **options) as guard:
        for batch in after_usual_batches([(3000, 9)]):
            optimizer.zero_grad()
            loss = guard.backward(batch, model).loss
            scaler.step(optimizer)
            scaler.update()
    assert (loss, guard.skipped_ids) == (0, ["48"])


@pytest.mark.parametrize("options", [{}, KEEP])
def test_one_that_does_not_fit_alone_is_left_out_although_a_split_is_exact(tmp_path, options):
    last = [(1500, 9), *USUAL[:7]]
    reference = train(tmp_path, small(), after_usual_batches(last, without=0), limit=None)
    run = train(tmp_path, small(), after_usual_batches(last), **TIGHT, **options)
    assert run.stats.skipped_examples == 1
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict())


@pytest.mark.parametrize(
    ("last", "options"), [(MANY, {}), (OUTLIER, {"on_unfit": "raise"}), (OUTLIER, {"on_oom": "raise"})]
)
def test_or_else_the_run_stops_with_a_dump(tmp_path, last, options):
    with pytest.raises(torch.OutOfMemoryError):
        train(tmp_path, small("contrastive"), after_usual_batches(last), **TIGHT, **options)
    assert len(dumps(tmp_path)) == 1


def test_too_many_outliers_stop_the_run(tmp_path):
    with pytest.raises(MemGuardError, match="max_skipped_fraction"):
        train(tmp_path, small("contrastive"), after_usual_batches(OUTLIER), max_skipped_fraction=0, **TIGHT)


def test_evaluation_never_leaves_an_example_out(tmp_path):
    model, (*usual, last) = small(), after_usual_batches([(9000, 9), *USUAL[:7]])
    with Guard(model, memory_limit="1MiB", dump_dir=tmp_path, **TIGHT) as guard:
        for batch in usual:
            guard.evaluate(batch, model)
        with pytest.raises(torch.OutOfMemoryError):
            guard.evaluate(last, model)
    assert guard.stats.skipped_examples == 0
