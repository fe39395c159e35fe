"""What memguard needs of Lightning that Lightning does not declare. Importing this does not import Lightning.

Each takes the running Trainer, of either package. Those that a usual step reads are ``attrgetter``s, which cost no
Python call.
"""

from operator import attrgetter
from typing import Any

#: The Trainer's method that ends a run, however that ends.
TEARDOWN = "_teardown"
#: The automatic optimization's, which takes the step's arguments, the optimizer and the batch's index.
MAKE_CLOSURE = "_make_closure"
#: Where a LightningModule notes the names of its metrics, when it first logs one.
METRIC_NAMES = "_metric_attributes"
#: Where Fabric keeps the module that it wraps.
FABRIC_CHILD = "_forward_module"

#: Objects that Lightning keeps to itself.
training_source = attrgetter("fit_loop._data_source")
validation_source = attrgetter("fit_loop.epoch_loop.val_loop._data_source")
training_loader = attrgetter("fit_loop._combined_loader")
training_fetcher = attrgetter("fit_loop._data_fetcher")
#: What ``self.log`` writes to in the running loop, if that logs.
results = attrgetter("_results")

#: The batch that a step took last from its ``dataloader_iter``.
last_fetched = attrgetter("fit_loop._data_fetcher._batch")
#: The step that loggers are given, its key in the state of the epoch loop, and whether they are due.
logging_step = attrgetter("fit_loop.epoch_loop._batches_that_stepped")
LOGGING_STEP_KEY = "_batches_that_stepped"
is_logging_due = attrgetter("_logger_connector.should_update_logs")
#: True while weight averaging updates BatchNorm.
skips_backward = attrgetter("fit_loop.epoch_loop.automatic_optimization._skip_backward")
#: A method that says whether the schedulers that step once an epoch follow the batch in hand.
last_batch_test = attrgetter("fit_loop.epoch_loop._num_ready_batches_reached")


def is_accumulating(trainer: Any) -> bool:
    """Whether no optimizer steps on the batch in hand."""
    return bool(trainer.fit_loop._should_accumulate())


def adds_distributed_sampler(trainer: Any) -> bool:
    connector = trainer._accelerator_connector
    return bool(connector.use_distributed_sampler and connector.is_distributed)


def combined_loaders(trainer: Any) -> Any:
    """The running loop's loaders as the user nested them, if each batch has a part from each of several."""
    loader = trainer._active_loop and trainer._active_loop._combined_loader
    return None if loader is None or loader._mode == "sequential" or len(loader.flattened) < 2 else loader.iterables


def can_set_next_validation(trainer: Any) -> bool:
    """From Lightning 2.5 on, which brought this public name along."""
    return hasattr(trainer.fit_loop.epoch_loop, "restarted_on_last")


def set_next_validation(trainer: Any, *, is_skipped: bool) -> None:
    trainer.fit_loop.epoch_loop._skip_next_val = is_skipped


def run_training_step(trainer: Any, kwargs: dict[str, Any]) -> Any:
    """The closure's first part. Returns a ``ClosureResult``."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._training_step(kwargs)


def zero_grad_function(trainer: Any, optimizer: Any, batch_idx: int) -> Any:
    """The closure's second part. None inside an accumulation."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._make_zero_grad_fn(batch_idx, optimizer)


FABRIC_LOADER_CLASS = "_FabricDataLoader"
#: Where Fabric's wrapper keeps its DataLoader, and its count of passes, which it gives the sampler as the epoch.
FABRIC_LOADER, FABRIC_PASSES = "_dataloader", "_num_iter_calls"


def is_from_lr_find(scheduler: object) -> bool:
    """``lr_find`` puts a scheduler of its own in place of the module's."""
    return type(scheduler).__module__.endswith(".tuner.lr_finder")
