"""Where in a program memory ran out, read from a traceback, and what cures it there."""

import re
import traceback as tracebacks
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import FrameType

from memguard.formats.incident import Cause


@dataclass(frozen=True)
class Place:
    """Work other than a step's forward and backward, which a smaller batch seldom cures."""

    #: Completes "Memory ran out ...".
    where: str
    #: Finds it in a frame, which is written as "path:function", then its source lines.
    frame: str
    #: The cause, or several candidates, and the remedy when the GPU is full.
    causes: tuple[Cause, ...]
    remedy: str
    #: The remedy when the host's RAM is. Empty where the place tells nothing about that.
    host_remedy: str = ""


_FEWER_WORKERS = "Use fewer DataLoader workers, a smaller prefetch_factor or shuffle buffer, or give the job more RAM."

PINNING = Place(
    "while a batch was pinned",
    r"pin_memory\.py:|\.pin_memory\(",
    ("host",),
    "Set pin_memory=False, or lower prefetch_factor: pinned memory is the host's, although CUDA reports its lack. With "
    "several ranks, have each select its own GPU before it loads data.",
    "Set pin_memory=False, or lower prefetch_factor.",
)
LOADER = Place(
    "in the DataLoader",
    r"utils/data/(?:dataloader|_utils/\w+)\.py:|multiprocessing/(?:reductions|spawn)\.py:(?:reduce|rebuild|_main\b)",
    ("outside_step",),
    "Keep the dataset and its collate function on the CPU: each worker that uses the GPU takes memory there.",
    _FEWER_WORKERS,
)
LOADING = Place(
    "while a checkpoint was loaded",
    r"torch/serialization\.py:(?:_?load|_legacy_load|\w*restore_location)|safetensors/torch\.py:load|torch\.load\("
    r"|:_?(?:load_(?:from_)?checkpoint|load_state_dict|load_optimizer\w*|restore_from|resume_start)$",
    ("outside_step",),
    'Load it on the CPU, with torch.load(path, map_location="cpu"), and delete it after load_state_dict. Otherwise '
    "a second copy goes to the GPU that saved it, from every rank.",
    "Load it with torch.load(path, mmap=True), so that the ranks of a node share one copy, or give the job more RAM.",
)
SAVING = Place(
    "while a checkpoint was saved",
    r"torch/serialization\.py:_?save|torch\.save\("
    r"|:_?(?:(?:save|dump)_checkpoint|save_(?:pretrained|model|to)|(?:get_|full_)?(?:model_|optim_)?state_dict)$",
    ("outside_step",),
    "Save a sharded checkpoint, or gather it on the CPU of one rank (in FSDP, offload_to_cpu=True and "
    "rank0_only=True). Make no copy of the state on the GPU.",
    "Save a sharded checkpoint, or gather it on one rank only, or give the job more RAM.",
)
METRIC = Place(
    "while a metric was computed",
    r"torchmetrics/.*:(?:_?compute$|\w+\n.*\bcompute\()|:compute_metrics$|(?:jiwer/\w+|evaluate/module)\.py:",
    ("leak", "outside_step"),
    "Have the metric keep counts and not every prediction, and reset it after each epoch. In torchmetrics, see "
    "compute_on_cpu=True and thresholds=.",
    "Score the predictions in parts and add up the counts. In transformers' Trainer, see "
    "preprocess_logits_for_metrics and batch_eval_metrics.",
)
JOINING = Place(
    "while the outputs of many batches were joined",
    r":(?:nested_concat|\w+_pad_and_concatenate|dim_zero_cat)$"
    r"|:\w*(?:eval|valid|predict|test|epoch_end)\w*\n.*(?:torch|np)\.(?:cat|concat\w*|[vh]?stack)\(",
    ("leak", "outside_step"),
    "Keep less of each batch, or move it to the CPU first. In transformers' Trainer, see "
    "preprocess_logits_for_metrics and eval_accumulation_steps.",
    "Keep less of each batch, such as token ids in place of logits. In transformers' Trainer, see "
    "preprocess_logits_for_metrics.",
)
OPTIMIZER = Place(
    "in the optimizer's step",
    r"optim(?:i[sz]ers?)?(?:/\w+)*\.py:(?:step|wrapper|_init_group|init_state|_(?:single|multi)_tensor_\w+|_fused_\w+)$",
    ("static",),
    "No batch size cures this. Give the optimizer fused=True or foreach=False, which need no copy of its state. If "
    "that is not enough, use an optimizer with less state, train fewer parameters, or shard the model.",
    "The optimizer's state is in RAM. Use an optimizer with less state, or give the job more RAM.",
)
MODEL = Place(
    "while the model was built or moved to the GPU",
    r"nn/modules/module\.py:(?:_apply|convert)$|:from_pretrained$",
    ("static",),
    "No batch size cures this. Check that no earlier model is still on the GPU. Then load the weights in 16 bits, or "
    "shard the model before it is moved.",
    "Load the weights in 16 bits, or on one rank of each node only, or give the job more RAM.",
)
TRANSFER = Place(
    "while the batch was moved to the GPU",
    r":(?:move_data_to_device|transfer_batch_to_device|send_to_device|_prepare_inputs?)$"
    r"|\b(?:batch|inputs?|features?)\b[^(\n]*\.(?:cuda\(|to\([^)\n]*(?:device|cuda))",
    ("batch_too_large", "outlier", "leak"),
    "Move only what the step needs, and free the last step's outputs first. If the batch itself is large, make it "
    "smaller.",
)
#: Lightning's loops have methods that are named like hooks.
HOOK = Place(
    "in a hook",
    r":on_(?!run_|advance_|iteration_)\w+$",
    ("outside_step",),
    "Look at what that code allocates. Run it under torch.no_grad(), update copies of the weights in place, and keep "
    "what it collects on the CPU.",
    "Have that code keep less, or give the job more RAM.",
)
#: Where tensors pile up from batch to batch.
GATHERING = METRIC, JOINING
#: Where several match, as when a callback saves a checkpoint, the first tells most.
_PLACES = PINNING, LOADER, LOADING, SAVING, METRIC, JOINING, OPTIMIZER, MODEL, TRANSFER, HOOK

# As Python, Rich and IPython print a frame.
_FRAME = re.compile(
    r"""(?<![^\s"'])([^\s"']+\.py)"?(?::\d+|, line \d+)?,? in (?:[\w<>]+\.)*?((?:\w+\.)?[\w<>]+)(?![\w.<>]).*"""
)
# Frameworks run the step inside the optimizer's, and a validation inside hooks. What is outside the step tells nothing.
_STEP = re.compile(
    r":(?:(?:training|validation|test|predict|prediction)_step|compute_loss|backward)$|closure\(\)|guard\.py:evaluate$",
    re.M,
)
_OWN_FRAME = re.compile(r'File "(.*)", line (\d+), in (?:.*<locals>\.)?(\S+)$', re.M)
_PACKAGE = Path(__file__).parents[1]


def format_frames(frames: Iterable[tuple[FrameType, int]]) -> str:
    """As a traceback, outermost first. From Python 3.11 on, each method is named with its class."""
    named = [
        (f.f_code.co_filename, line, getattr(f.f_code, "co_qualname", f.f_code.co_name), None) for f, line in frames
    ]
    return "".join(tracebacks.format_list(named))


def caller_in(frames: str) -> Place | None:
    """For work outside a step that is in none of the known places: the innermost code that called torch."""
    for file, line, name in reversed(_OWN_FRAME.findall(frames)):
        if "torch" not in (path := Path(file)).parts and not path.is_relative_to(_PACKAGE):
            return replace(HOOK, where=f"in {name} ({path.name}, line {line})")
    return None


@lru_cache(maxsize=8)  # Rescues that are alike have one traceback.
def place_in(traceback: str) -> Place | None:
    """None for a step's forward or backward, and where the traceback does not tell."""
    paragraphs = re.split(r"\n *\n|╮", traceback.replace("\\", "/"))
    _, *parts = _FRAME.split("\n".join(map(_unfolded, paragraphs)))
    frames: list[tuple[str, str]] = []  # The innermost first.
    is_in_model = False
    for path, name, source in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        # Rich and IPython also show the lines around the one that ran.
        lines = [line for line in source.splitlines() if "❱" in line or "-> " in line[:8]] or source.splitlines()[:3]
        frame = "\n".join([f"{path}:{name.rpartition('.')[2]}", *filter(None, lines)])
        frames = [] if _STEP.search(frame) else [(name, frame), *frames]
        is_in_model |= not frames or name.endswith("forward")
    for place in _PLACES:
        for depth, (name, frame) in enumerate(frames):
            # An outer frame's line may move the batch and also call the model, and a model joins tensors of its own.
            trusts_source = not ((depth and place is TRANSFER) or (is_in_model and place is JOINING))
            if re.search(place.frame, frame if trusts_source else frame.partition("\n")[0], re.M):
                return replace(HOOK, where=f"in {name}") if place is HOOK else place
    return None


def _unfolded(paragraph: str) -> str:
    """Rich gives a frame's heading a paragraph, and folds it anywhere if the path is long."""
    heading = re.fullmatch(r"([^│]+\.py:\d+)in([\w<>]+)", "".join(paragraph.split()))
    return f"{heading[1]} in {heading[2]}" if heading else paragraph
