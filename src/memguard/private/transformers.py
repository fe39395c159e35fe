"""What memguard needs of transformers that it does not declare. Importing this does not import transformers."""

from typing import Any

#: The Trainer's method that makes the sampler of its own DataLoader.
TRAIN_SAMPLER = "_get_train_sampler"
#: The one that writes a checkpoint. The ``on_save`` hook comes only after it.
SAVE_CHECKPOINT = "_save_checkpoint"


def generation_options(trainer: Any) -> dict[str, Any]:
    """What ``evaluate`` or ``predict`` passes to ``generate``. Only ``Seq2SeqTrainer``'s own set it, so there may be
    none, which its ``prediction_step`` allows for too."""
    return dict(vars(trainer).get("_gen_kwargs", {}))


def is_output_recorder(hook: object) -> bool:
    """A model puts these on its layers for good, once it is asked for its hidden states. They only add to a list."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
