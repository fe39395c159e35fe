"""What the scenarios share: random speech, a quiet Trainer, and reading back what the guard recorded."""

import argparse
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

from memguard.formats.runlog import Event, read_events

ON_CUDA = torch.cuda.is_available()

Batch = dict[str, Any]


class Utterance(NamedTuple):
    id: str
    frames: int
    tokens: int = 0


@dataclass(frozen=True)
class RandomBatch:
    """Collates utterances into noise of their lengths. Memory depends on nothing else."""

    features: int
    vocabulary: int = 2

    def __call__(self, utterances: Sequence[Utterance]) -> Batch:
        ids, frames, tokens = zip(*utterances, strict=True)
        batch = {
            "ids": list(ids),
            "features": torch.randn(len(ids), max(frames), self.features),
            "feature_lens": torch.tensor(frames),
        }
        if any(tokens):
            batch["tokens"] = torch.randint(1, self.vocabulary, (len(ids), max(tokens)))
            batch["token_lens"] = torch.tensor(tokens)
        return batch


class AdamModule(pl.LightningModule):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def make_trainer(out: Path, *callbacks: pl.Callback, **options: Any) -> pl.Trainer:
    return pl.Trainer(
        accelerator="cuda" if ON_CUDA else "cpu",
        devices=1,
        default_root_dir=out,
        callbacks=list(callbacks),
        max_epochs=1,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )


def work_on_a_side_stream(size_bytes: int) -> None:
    """Like decoding or augmentation in a stream of its own, whose freed memory no other stream can reuse."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.zeros(size_bytes, dtype=torch.uint8, device="cuda")


def events(out: Path, kind: str, rank: int = 0) -> list[Event]:
    """The events of one kind, from the latest run in the log."""
    log = list(read_events(out / "memguard" / f"run-rank{rank}.jsonl"))
    start = max(index for index, event in enumerate(log) if event["event"] == "start")
    return [event for event in log[start:] if event["event"] == kind]


def describe(oom: Event) -> str:
    return f"step {oom['step']}, in {oom['phase']}, {oom['cause']}: {oom['evidence']} {oom['outcome']}"


def totals(out: Path, rank: int = 0) -> str:
    (end,) = events(out, "end", rank)
    return ", ".join(f"{name}={end[name]}" for name in ("steps", "ooms", "recomputes", "offloads", "skipped_examples"))


def main(run: Callable[[Path], list[str]], name: str) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m examples.scenarios.{name}")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs", name), help="for the run log and dumps")
    out = parser.parse_args().out
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
    torch.set_float32_matmul_precision("high" if ON_CUDA else "highest")
    torch.manual_seed(0)
    if conclusions := run(out):
        print("\nWhat the guard concluded:", *conclusions, sep="\n  ")
