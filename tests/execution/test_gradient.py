"""A split batch trains as the whole batch would."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memguard import Example, Layout, MemGuardError, Signature, load_dump, register_layout, split_batch
from memguard.batches import registry
from tests.toy import (
    Toy,
    collate,
    dumps,
    events,
    fit,
    gradient_error,
    lengths,
    loader,
    pl,
    too_many,
    trainer,
    trying_every_batch,
)

pytestmark = pytest.mark.one_in(2)

PLACES = ["forward", "early", "middle", "late"]
SIZES = lengths(32)


def unguarded(folder, model, data=None, **options):
    trainer(folder, **options).fit(model, data or loader(SIZES))
    return model


def on_batch(index, place, most=3):
    """A spike for one batch alone, so that the batches before it run whole."""
    first = index * 8
    spike = too_many(most, place)
    return lambda batch: spike(batch) if first <= int(batch["ids"][0]) < first + 8 else None


def test_with_no_split_the_weights_are_bit_identical(tmp_path):
    class Noisy(Toy):
        def loss(self, batch):
            return super().loss({**batch, "features": torch.dropout(batch["features"], 0.1, True)})

    reference = unguarded(tmp_path, Noisy(optimizer="adam"), accumulate_grad_batches=2)
    model = Noisy(optimizer="adam")
    guard = fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=2)
    assert (guard.stats.steps, guard.stats.splits) == (4, 0)
    assert all(map(torch.equal, model.parameters(), reference.parameters()))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reduction", ["mean", "token_mean", "sum"])
@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.one_in(5)
def test_every_reduction_and_place(tmp_path, capsys, place, reduction, is_told):
    model = Toy(reduction, spike=too_many(3, place))
    guard = fit(tmp_path, model, loader(SIZES), guard={"loss_reduction": reduction if is_told else "auto"})
    assert guard.stats.splits == 4
    assert gradient_error(model, unguarded(tmp_path, Toy(reduction))) < 1e-5
    assert (f'("{reduction}")' in capsys.readouterr().out) is not is_told


@pytest.mark.parametrize("share", [0.2, 0.35, 0.5, 0.65, 0.8, 0.95])
def test_a_cap_anywhere_under_the_peak(tmp_path, share):
    reference = Toy("token_mean")
    peak_bytes = fit(tmp_path, reference, loader(SIZES, 16)).stats.peak_allocated_bytes
    model = Toy("token_mean")
    guard = fit(tmp_path, model, loader(SIZES, 16), limit=int(peak_bytes * share))
    assert guard.stats.splits > 0
    assert guard.stats.peak_allocated_bytes <= peak_bytes * share
    assert gradient_error(model, reference) < 1e-5


def test_a_function_as_the_reduction(tmp_path):
    class PerFrame(Toy):
        def loss(self, batch):
            return self.token_losses(batch).sum() / batch["feature_lens"].sqrt().sum()

    model = PerFrame(spike=too_many(3, "middle"))
    fit(tmp_path, model, loader(SIZES), guard={"loss_reduction": lambda piece: piece["feature_lens"].sqrt().sum()})
    assert gradient_error(model, unguarded(tmp_path, PerFrame())) < 1e-5


def test_auto_finds_a_mean_over_frames(tmp_path):
    class PerFrame(Toy):
        def loss(self, batch):
            return self.token_losses(batch).sum() / batch["feature_lens"].sum()

    model = PerFrame(spike=too_many(3, "forward"))
    fit(tmp_path, model, loader(SIZES))
    assert gradient_error(model, unguarded(tmp_path, PerFrame())) < 1e-5


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("index", [0, 1, 2, 3])
@pytest.mark.parametrize("checkpointing", [None, "reentrant"])
@pytest.mark.one_in(3)
def test_accumulation(tmp_path, place, index, checkpointing):
    model = Toy("token_mean", spike=on_batch(index, place), checkpointing=checkpointing)
    guard = fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=3)
    assert guard.stats.ooms > 0
    assert gradient_error(model, unguarded(tmp_path, Toy("token_mean"), accumulate_grad_batches=3)) < 1e-5


@pytest.mark.parametrize("place", PLACES)
def test_checkpointing_clipping_and_a_scheduler(tmp_path, place):
    class Scheduled(Toy):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]

    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    model = Scheduled(spike=too_many(3, place), checkpointing="plain")
    fit(tmp_path, model, loader(SIZES), **options)
    reference = unguarded(tmp_path, Scheduled(), **options)
    assert gradient_error(model, reference) < 1e-5
    assert model.optimizers().param_groups[0]["lr"] == 0.002 / 4
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("place", ["forward", "middle"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(tmp_path, place, precision):
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=128.0) if precision == "16-mixed" else None
        return {"plugins": [pl.plugins.MixedPrecision(precision, "cpu", scaler)], "accumulate_grad_batches": 2}

    model = Toy("token_mean", spike=too_many(3, place))
    fit(tmp_path, model, loader(SIZES), **options())
    assert gradient_error(model, unguarded(tmp_path, Toy("token_mean"), **options())) < 0.02


@pytest.mark.parametrize("place", ["forward", "middle"])
@pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "ignore_compile_internals"), reason="this torch compiles nothing under the CPU meter"
)
def test_torch_compile(tmp_path, place):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model = Toy("token_mean", spike=too_many(3, place))
    model.block.compile(backend=backend, dynamic=True)
    model.join.forward = torch.compile(model.join.forward, backend=backend, dynamic=True)
    guard = fit(tmp_path, model, loader(SIZES))
    assert guard.stats.splits == 4
    assert graphs
    assert gradient_error(model, unguarded(tmp_path, Toy("token_mean"))) < 1e-5


@pytest.mark.parametrize("place", ["forward", "late"])
def test_a_step_that_edits_its_batch(tmp_path, place):
    class Editing(Toy):
        def training_step(self, batch, batch_idx):
            batch["features"].data.mul_(2)
            batch["tokens"] = batch.pop("tokens").clamp(max=5)
            return self.loss(batch)

    model = Editing(spike=too_many(3, place))
    fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=2)
    assert gradient_error(model, unguarded(tmp_path, Editing(), accumulate_grad_batches=2)) < 1e-5
    saved = load_dump(tmp_path / "memguard" / "oom-step0-rank0.pt").batch
    assert torch.equal(saved["features"], next(iter(loader(SIZES)))["features"])


class Counting(Toy):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(()))
        self.register_buffer("large", torch.zeros(2**19))
        self.total, self.listed = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.outputs, self.step_logs, self.after_backward = [], [], 0

    def training_step(self, batch, batch_idx):
        size = len(batch["ids"])
        self.seen += size
        self.large[0] += size
        self.rebound = self.rebound + size
        self.total(batch["token_lens"].sum().float())
        self.listed.update(batch["token_lens"].float())
        self.log("frames", batch["feature_lens"].float().mean(), on_step=True, on_epoch=True, batch_size=size)
        self.log("examples", float(size), reduce_fx="sum", on_step=True, on_epoch=True)
        self.log("longest", batch["feature_lens"].max().float(), reduce_fx="max", on_step=True, on_epoch=True)
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=size)
        return {"loss": loss, "lengths": batch["token_lens"], "ids": batch["ids"], "tokens": batch["tokens"]}

    def on_after_backward(self):
        self.after_backward += 1

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs.append(
            {key: value.tolist() if torch.is_tensor(value) else value for key, value in outputs.items()}
        )
        self.step_logs.append({key: float(value) for key, value in self.trainer.callback_metrics.items()})


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reduction", ["token_mean", "sum"])
@pytest.mark.one_in(3)
def test_logs_metrics_buffers_and_outputs_count_no_failed_attempt(tmp_path, place, reduction):
    reference = unguarded(tmp_path, Counting(reduction=reduction), accumulate_grad_batches=2)
    model = Counting(reduction=reduction, spike=too_many(3, place))
    fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=2)

    assert (model.seen, model.rebound, model.large[0], model.after_backward) == (32, 32, 32, 4)
    assert model.total.compute() == reference.total.compute()
    assert sorted(model.listed.compute()) == sorted(reference.listed.compute())
    torch.testing.assert_close(model.trainer.callback_metrics, reference.trainer.callback_metrics)
    for ours, theirs in zip(model.step_logs, reference.step_logs, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    for ours, theirs in zip(model.outputs, reference.outputs, strict=True):
        assert ours.pop("loss") == pytest.approx(theirs.pop("loss"), rel=1e-5)
        assert ours == theirs


def test_batch_norm_counts_only_the_pieces_that_were_trained(tmp_path):
    class Normed(Toy):
        def __init__(self, **options):
            super().__init__(**options)
            self.norm = nn.BatchNorm1d(8)

        def loss(self, batch):
            return super().loss({**batch, "features": self.norm(batch["features"].mT).mT})

    model = Normed(spike=too_many(4, "late"))
    fit(tmp_path, model, loader([(50, 5)] * 8))
    assert model.norm.num_batches_tracked == 2


def test_pieces_are_trimmed_and_an_outlier_pads_no_one(tmp_path):
    shapes = []

    class Watched(Toy):
        def backward(self, loss):
            super().backward(loss)
            shapes.append(self.shape)

        def loss(self, batch):
            self.shape = (*batch["features"].shape[:2], batch["tokens"].shape[1])
            return super().loss(batch)

    sizes = [(40, 4), (42, 4), (400, 40), (38, 5), (41, 3), (39, 4), (40, 4), (37, 4)]
    fit(tmp_path, Watched(), loader(sizes), limit="12MiB")
    assert shapes == [(1, 400, 40), (7, 42, 5)]


@pytest.mark.parametrize(("size", "halves"), [(20, [10, 10]), (21, [11, 10])])
def test_a_batch_that_fails_unexpectedly_is_halved(tmp_path, size, halves):
    trained = []

    class Watched(Toy):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            trained.append(len(batch["ids"]))
            return loss

    model = Watched(spike=too_many(size - 1, "forward"))
    fit(tmp_path, model, loader([(40, 4)] * size, size), guard={"loss_reduction": "mean"})
    assert trained == halves


def test_a_kept_loss_does_not_hold_the_failed_graph(tmp_path):
    class Keeping(Toy):
        def training_step(self, batch, batch_idx):
            self.kept = [*getattr(self, "kept", []), self.loss(batch)]
            return self.kept[-1]

    data = loader([(100, 12)] * 8)
    forward_bytes = fit(tmp_path, Toy(), data).stats.peak_allocated_bytes
    guard = fit(tmp_path, Keeping(spike=too_many(4, "early")), data, limit=forward_bytes)
    assert guard.stats.ooms == 1


@pytest.mark.parametrize("place", ["forward", "late"])
def test_arrays_edited_in_place_and_parameters_outside_the_module(tmp_path, place):
    class Loose(Toy):
        def __init__(self, **options):
            super().__init__(**options)
            self.outside = [torch.ones(1, requires_grad=True)]

        def loss(self, batch):
            batch["gain"] *= 2
            features = batch["features"] * torch.from_numpy(batch["gain"])[:, None, None]
            return super().loss({**batch, "features": features}) * self.outside[0].sum()

        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), *self.outside], lr=0.002)

    def data():
        batches = [{**batch, "gain": torch.ones(8).numpy()} for batch in loader(SIZES)]
        return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=dict)

    model, reference = Loose(spike=too_many(3, place)), Loose()
    fit(tmp_path, model, data())
    assert gradient_error(model, unguarded(tmp_path, reference, data())) < 1e-5
    torch.testing.assert_close(model.outside, reference.outside)


def test_an_earlier_batch_is_run_again_as_it_ran_and_leaves_no_second_trace(tmp_path):
    class Ramped(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            self.ramp = 1.0 + batch_idx

        def training_step(self, batch, batch_idx):
            self.batches.append(batch_idx)
            return self.ramp * self.loss(batch)

    model = Ramped(spike=on_batch(3, "late"))
    fit(tmp_path, model, loader(SIZES), accumulate_grad_batches=4)
    assert gradient_error(model, unguarded(tmp_path, Ramped(), accumulate_grad_batches=4)) < 1e-5
    assert [model.batches.count(index) for index in range(3)] == [1, 1, 1]


def test_a_piece_that_returns_none_is_reported_and_weighs_nothing(tmp_path, capsys):
    class Picky(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if len(batch["ids"]) > 1 else None

    sizes, model = [(50, 5), (40, 4), (45, 4)], Picky(spike=too_many(2, "forward"))
    fit(tmp_path, model, loader(sizes), guard={"loss_reduction": "mean"})
    assert "1 example went untrained" in capsys.readouterr().out
    assert gradient_error(model, unguarded(tmp_path, Picky(), loader(sizes, batch_sampler=[[0, 2]]))) < 1e-5


def test_auto_follows_the_training_mode_and_sees_through_augmentation(tmp_path):
    class Moody(Toy):
        def loss(self, batch):
            return super().loss(batch) / (1 if self.training else len(batch["ids"]))

    class Augmented(Toy):
        def loss(self, batch):
            return super().loss(batch) + self.training * torch.rand(())

    for model_class, reduction in ((Moody, "sum"), (Augmented, "token_mean")):
        model = model_class(reduction, spike=too_many(3, "forward"))
        fit(tmp_path, model, loader(SIZES))
        assert gradient_error(model, unguarded(tmp_path, model_class(reduction))) < 1e-5


def test_auto_waits_for_a_batch_that_can_tell(tmp_path):
    sizes = [(120 - row // 8, 9) for row in range(56)] + SIZES[:8]
    model = Toy("token_mean", spike=too_many(3, "forward"))
    fit(tmp_path, model, loader(sizes))
    assert gradient_error(model, unguarded(tmp_path, Toy("token_mean"), loader(sizes))) < 1e-5


class Opaque:
    def __init__(self, items):
        self.items = lambda: items


class ReadsOpaque(Toy):
    def training_step(self, batch, batch_idx):
        return self.loss(collate(batch.items()))


def opaque_loader():
    return torch.utils.data.DataLoader(loader(SIZES).dataset, batch_size=8, collate_fn=Opaque)


def opaque_signature(batch):
    items = batch.items()
    return Signature(len(items), max(len(item[0]) for item in items), max(len(item[1]) for item in items))


def split_opaque(batch, pieces):
    return [Opaque(batch.items()[start::pieces]) for start in range(pieces)]


def test_the_users_own_signature_and_split(tmp_path):
    model = ReadsOpaque("token_mean", spike=too_many(3, "middle"))
    options = {"signature_fn": opaque_signature, "split_fn": split_opaque}
    guard = fit(tmp_path, model, opaque_loader(), guard=options)
    assert guard.stats.splits == 4
    assert gradient_error(model, unguarded(tmp_path, Toy("token_mean"))) < 1e-5


def test_a_registered_layout_may_index_tensors_with_its_rows(tmp_path, monkeypatch):
    class Indexing(Layout):
        def matches(self, batch):
            return isinstance(batch, Opaque)

        def examples(self, batch):
            return [Example(len(features), len(tokens)) for features, tokens, _ in batch.items()]

        def take(self, batch, rows):
            return Opaque([batch.items()[row] for row in torch.arange(len(batch.items()))[rows].tolist()])

    monkeypatch.setattr(registry, "_layouts", list(registry._layouts))
    register_layout(Indexing)
    model = ReadsOpaque("token_mean", spike=too_many(3, "middle"))
    guard = fit(tmp_path, model, opaque_loader())
    assert guard.stats.splits == 4
    assert gradient_error(model, unguarded(tmp_path, Toy("token_mean"))) < 1e-5


def test_a_split_fn_that_loses_examples_is_refused(tmp_path):
    options = {"split_fn": lambda batch, pieces: split_batch(batch, pieces)[1:]}
    with pytest.raises(MemGuardError, match="hold every example once"):
        fit(tmp_path, Toy(spike=too_many(3, "forward")), loader(SIZES), guard=options)


def test_an_unknown_layout_says_what_to_give_then_dumps_and_raises(tmp_path, capsys):
    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, ReadsOpaque(spike=on_batch(2, "forward")), opaque_loader())
    assert "signature_fn= and split_fn=" in capsys.readouterr().out
    assert len(dumps(tmp_path)) == 1


@pytest.mark.parametrize("unfreezes", [True, False])
def test_layers_that_are_frozen_or_unfrozen_inside_an_accumulation(tmp_path, unfreezes):
    class Switching(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            self.block.requires_grad_(unfreezes == bool(batch_idx))

    def spike(batch):
        return ("late", 2**31) if "8" in batch["ids"] and len(batch["ids"]) > 4 else None

    guarded, plain = Switching(spike=spike), Switching()
    guard = fit(tmp_path, guarded, loader(lengths(16)), "1GiB", accumulate_grad_batches=2)
    trainer(tmp_path, accumulate_grad_batches=2).fit(plain, loader(lengths(16)))
    assert guard.stats.ooms == 1
    assert gradient_error(guarded, plain) < 1e-5
    assert torch.allclose(guarded.block.weight, plain.block.weight, rtol=0, atol=1e-7)
    assert guarded.block.weight.requires_grad == unfreezes


@pytest.mark.parametrize("change", ["flag", "cleared", None])
def test_gradients_that_a_rerun_does_not_bring_back_are_warned_of_though_the_loss_is_the_same(tmp_path, change):
    class Switching(Toy):
        def token_losses(self, batch):
            return nn.functional.dropout(super().token_losses(batch), 0.3)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx and change == "flag":
                self.embed.register_forward_hook(lambda module, inputs, output: output.detach())
            if batch_idx and change == "cleared":
                self.block.zero_grad()

    def spike(batch):
        return ("late", 2**31) if "8" in batch["ids"] and len(batch["ids"]) > 4 else None

    guard = fit(tmp_path, Switching(spike=spike), loader(lengths(16)), "1GiB", accumulate_grad_batches=2)
    assert guard.stats.ooms == 1
    assert any(event["kind"] == "rerun_differs" for event in events(tmp_path, "notice")) == bool(change)


def test_an_oom_is_diagnosed_beside_a_lazy_layer_that_never_ran(tmp_path):
    model = Toy(spike=lambda batch: ("forward", 2**31) if len(batch["ids"]) > 4 else None)
    model.unused = nn.LazyLinear(3)
    assert fit(tmp_path, model, loader(lengths(8)), "1GiB").stats.ooms
    assert "failed_diagnosing" not in [event["kind"] for event in events(tmp_path, "notice")]


@pytest.mark.costly
def test_hundreds_of_ooms_leave_memory_where_it_began(tmp_path):
    class Flaky(Toy):
        """Every batch but the first two fails once, in turn at each place."""

        def training_step(self, batch, batch_idx):
            is_whole = batch_idx > 1 and len(batch["ids"]) == 2
            self.spike = (lambda _: (PLACES[batch_idx % 4], 2**31)) if is_whole else None
            return self.loss(batch)

    with trying_every_batch():
        guard = fit(tmp_path, Flaky(width=4), loader([(6, 2)] * 404, 2), guard={"loss_reduction": "mean"})
    resting = [step["resting_bytes"] for step in events(tmp_path, "step")]
    assert guard.stats.ooms == 200
    assert set(resting[2:]) == {resting[1]}
    assert len(dumps(tmp_path)) == 20


def test_auto_looks_again_once_rows_hold_several_supervisions(tmp_path):
    class PerSupervision(Toy):
        def loss(self, batch):
            torch.empty(len(batch["inputs"]) << 20)
            supervisions = batch["supervisions"]
            frames = batch["inputs"][supervisions["sequence_idx"], supervisions["start_frame"]]
            return self.front(frames).square().mean()

    def batch_of(counts):
        owners = torch.repeat_interleave(torch.tensor(counts))
        places = torch.cat([torch.arange(count) for count in counts])
        sizes = 10 + owners
        return {
            "inputs": torch.randn(len(counts), int((places * sizes + sizes).max()), 8, generator=generator),
            "supervisions": {
                "sequence_idx": owners,
                "start_frame": places * sizes,
                "num_frames": sizes,
                "text": ["x" * (int(row) % 3 + 5) for row in owners],
            },
        }

    generator = torch.Generator().manual_seed(0)
    data = torch.utils.data.DataLoader([batch_of([1] * 8), batch_of([1, 1, 2, 1, 3, 1, 4, 2])], batch_size=None)
    model = PerSupervision()
    assert fit(tmp_path, model, data, limit="20MiB").stats.splits == 2
    assert gradient_error(model, unguarded(tmp_path, PerSupervision(), data)) < 1e-5
