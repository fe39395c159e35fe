"""What memguard needs of transformers that it does not declare. Importing this does not import transformers."""

from operator import attrgetter

#: The Trainer's method that makes the sampler of its own DataLoader.
TRAIN_SAMPLER = "_get_train_sampler"
#: The one that writes a checkpoint. The ``on_save`` hook comes only after it.
SAVE_CHECKPOINT = "_save_checkpoint"
#: What the running ``evaluate`` or ``predict`` of a ``Seq2SeqTrainer`` passes to ``generate``.
generation_options = attrgetter("_gen_kwargs")
