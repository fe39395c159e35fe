"""Each of Lightning's undeclared names is used once, so that a release which moves one fails here, and not in a run."""

import pytest
import torch
from lightning_fabric import Fabric
from torchmetrics import SumMetric

from memguard.private import lightning as private
from tests.toy import Toy, lengths, loader, pl, trainer

SIZES = lengths(6)


class Validated(Toy):
    def validation_step(self, batch):
        pass


def each_batch(function):
    """A callback, and the list of what ``function(trainer)`` gives at the end of each training batch."""
    found = []
    return pl.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: found.append(function(trainer))), found


def test_the_progress_of_a_fit(tmp_path):
    def is_last_batch(fitter):
        return private.last_batch_test(fitter)()

    facts = (private.is_accumulating, is_last_batch, private.logging_step, private.is_logging_due)
    callback, found = each_batch(lambda fitter: tuple(fact(fitter) for fact in facts))
    fitter = trainer(tmp_path, callback, accumulate_grad_batches=2, log_every_n_steps=2)
    fitter.fit(Toy(), loader(SIZES, 2))
    assert found == [(True, False, 0, False), (False, False, 0, False), (False, True, 1, True)]
    assert fitter.fit_loop.state_dict()["epoch_loop.state_dict"][private.LOGGING_STEP_KEY] == 2
    assert private.skips_backward(fitter) is False


def test_the_data(tmp_path):
    training, validation = loader(SIZES, 2), loader(SIZES, 6)
    callback, found = each_batch(lambda fitter: private.training_fetcher(fitter).fetched)
    fitter = trainer(tmp_path, callback)
    fitter.fit(Validated(), training, validation)
    assert found == [1, 2, 3]
    assert private.training_source(fitter).dataloader() is training
    assert private.validation_source(fitter).instance is validation
    assert not private.validation_source(fitter).is_module()
    assert private.training_loader(fitter).limits == [3]


def test_combined_loaders_and_a_step_that_fetches(tmp_path):
    class Fetching(Toy):
        def training_step(self, dataloader_iter):
            batch, *_ = next(dataloader_iter)
            found.append((private.last_fetched(self.trainer) is batch, private.combined_loaders(self.trainer)))

    found, loaders = [], {"first": loader(SIZES, 6), "second": loader(SIZES, 6)}
    for data in (loaders, loaders["first"]):
        trainer(tmp_path).fit(Fetching(), data)
    assert found == [(True, loaders), (True, None)]


def test_whether_a_sampler_is_added(tmp_path):
    assert not private.adds_distributed_sampler(trainer(tmp_path))
    assert private.adds_distributed_sampler(trainer(tmp_path, strategy="ddp", devices=2))
    assert not private.adds_distributed_sampler(trainer(tmp_path, strategy="ddp", use_distributed_sampler=False))


def test_the_parts_of_the_closure(tmp_path):
    def run_closure(fitter):
        loop, optimizer = fitter.fit_loop.epoch_loop.automatic_optimization, fitter.optimizers[0]
        arguments = {"batch": next(iter(loader(SIZES, 2))), "batch_idx": 0}
        assert private.run_training_step(fitter, arguments).closure_loss.requires_grad
        private.zero_grad_function(fitter, optimizer, 0)()
        assert all(parameter.grad is None for parameter in fitter.model.parameters())
        getattr(loop, private.MAKE_CLOSURE)(arguments, optimizer, 0).closure()
        private.results(fitter).log("training_step", "own", torch.tensor(3.0), on_step=True, on_epoch=False)
        return any(parameter.grad is not None for parameter in fitter.model.parameters())

    callback, found = each_batch(run_closure)
    (fitter := trainer(tmp_path, callback, max_steps=1)).fit(Toy(), loader(SIZES, 2))
    assert (found, fitter.logged_metrics["own"]) == ([True], 3)


def test_skipping_a_validation(tmp_path):
    validated = []
    callback = pl.callbacks.LambdaCallback(on_validation_end=lambda fitter, _: validated.append(fitter.global_step))
    fitter = trainer(tmp_path, callback, val_check_interval=1)
    assert private.can_set_next_validation(fitter) == (not pl.__version__.startswith("2.4."))
    private.set_next_validation(fitter, is_skipped=True)
    fitter.fit(Validated(), loader(SIZES, 2), loader(SIZES, 6))
    assert validated == ([2, 3] if private.can_set_next_validation(fitter) else [1, 2, 3])


def test_the_teardown_follows_an_error(tmp_path):
    calls, fitter = [], trainer(tmp_path, each_batch(lambda _: 1 / 0)[0])
    setattr(fitter, private.TEARDOWN, lambda: calls.append(None))
    with pytest.raises(ZeroDivisionError):
        fitter.fit(Toy(), loader(SIZES))
    assert len(calls) == 1


def test_the_names_of_a_modules_metrics(tmp_path):
    class Counts(Toy):
        def on_train_batch_end(self, *_):
            self.total.update(1.0)
            self.log("total", self.total)
            self.names = list(getattr(self, private.METRIC_NAMES).values())

    model = Counts()
    model.total = SumMetric()
    trainer(tmp_path).fit(model, loader(SIZES, 6))
    assert model.names == ["total"]


def test_fabrics_wrapper():
    model = torch.nn.Linear(1, 1)
    assert dict(Fabric(accelerator="cpu").setup(model).named_children())[private.FABRIC_CHILD] is model


def test_the_scheduler_of_lr_find(tmp_path):
    class Scheduled(Toy):
        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.ConstantLR(optimizer)]

        def on_train_batch_end(self, *_):
            found.append(private.is_from_lr_find(self.trainer.lr_scheduler_configs[0].scheduler))

    finder, found = pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False), []
    trainer(tmp_path, finder).fit(Scheduled(), loader(SIZES, 2))
    assert (found[:2], found[-1]) == ([True, True], False)
