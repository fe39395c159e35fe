"""Train a Conformer transducer on a Lhotse cuts manifest, with no batch size to tune.

python -m examples.conformer_transducer.train cuts.jsonl.gz
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lhotse import CutSet, Fbank, MultiCut
from lhotse.cut import Cut
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, PrecomputedFeatures
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from memguard import MemGuard, MemoryBucketingSampler

if __package__:
    from .model import Conformer, Transducer
else:
    from model import Conformer, Transducer

SAMPLING_RATE = 16_000
WARM_UP_STEPS = 1000


class Recognizer(pl.LightningModule):
    def __init__(self, alphabet: str, features: int, dim: int, layers: int, heads: int, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.token_ids = {character: index for index, character in enumerate(alphabet, start=1)}
        encoder = Conformer(features=features, dim=dim, layers=layers, heads=heads)
        self.transducer = Transducer(encoder, vocabulary=len(alphabet) + 1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        supervisions = batch["supervisions"]
        texts = [torch.tensor([self.token_ids[character] for character in text]) for text in supervisions["text"]]
        tokens = pad_sequence(texts, batch_first=True).to(self.device)
        token_lens = torch.tensor([len(text) for text in texts], device=self.device)
        loss = self.transducer(batch["inputs"], supervisions["num_frames"], tokens, token_lens)
        self.log("loss", loss, prog_bar=True, batch_size=len(texts))
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"], betas=(0.9, 0.98))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, _noam)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _noam(step: int) -> float:
    progress = (step + 1) / WARM_UP_STEPS
    return min(progress, progress**-0.5)


def read_utterances(path: Path) -> CutSet:
    """The manifest's transcribed speech, as cuts of one supervision each."""
    if not path.is_file():
        raise SystemExit(f"{path} is not a file. Give a Lhotse cuts manifest, such as cuts.jsonl.gz.")
    try:
        cuts = list(CutSet.from_file(path) or ())
    except Exception as error:  # Lhotse has no one class for a file that it cannot read.
        raise SystemExit(f"{path} is not a Lhotse cuts manifest: {error}") from error
    if cuts and not isinstance(cuts[0], Cut):
        raise SystemExit(f"{path} holds {type(cuts[0]).__name__}s, not cuts. Make cuts of them with `lhotse cut`.")

    cuts = [cut.filter_supervisions(lambda supervision: (supervision.text or "").strip()) for cut in cuts]
    transcribed = [cut for cut in cuts if cut.supervisions]
    if not transcribed:
        raise SystemExit(f"{path} has no cut with text, so there is nothing to train on.")
    if len(transcribed) < len(cuts):
        print(f"Left out {len(cuts) - len(transcribed)} of {len(cuts)} cuts, which have no text.")
    return CutSet.from_cuts(utterance for cut in transcribed for utterance in _utterances(cut))


def _utterances(cut: Cut) -> Iterator[Cut]:
    first, *others = cut.supervisions
    if not others and first.start == 0 and first.duration == cut.duration:
        yield cut
    else:
        yield from cut.trim_to_supervisions(keep_overlapping=False)


def choose_features(cuts: CutSet) -> tuple[CutSet, K2SpeechRecognitionDataset, int]:
    """The cuts' own features if all have them, or else Fbank from their audio. Also returns the features' width."""
    if all(cut.has_features for cut in cuts):
        dataset = K2SpeechRecognitionDataset(input_strategy=PrecomputedFeatures())
        return cuts, dataset, cuts[0].num_features
    if bare := next((cut for cut in cuts if not cut.has_recording), None):
        raise SystemExit(f"Cut {bare.id} has no audio, and not every cut has features. All need the one or the other.")
    fbank = Fbank()
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(fbank))
    return CutSet.from_cuts(map(_as_mono_audio, cuts)), dataset, fbank.feature_dim(SAMPLING_RATE)


def _as_mono_audio(cut: Cut) -> Cut:
    if isinstance(cut, MultiCut):
        cut = cut.to_mono()[0]
    return cut if cut.sampling_rate == SAMPLING_RATE else cut.resample(SAMPLING_RATE)


def choose_precision() -> str:
    if not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cuts", type=Path, help="a cuts manifest, with features or with audio")
    parser.add_argument("--out", type=Path, default=Path("exp"), help="for checkpoints, logs and dumps (%(default)s)")
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    parser.add_argument("--epochs", type=int, default=30, help="(%(default)s)")
    parser.add_argument("--steps", type=int, default=-1, help="stop after this many, even within an epoch")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="at the end of the warm-up (%(default)s)")
    parser.add_argument("--layers", type=int, default=17, help="(%(default)s)")
    parser.add_argument("--dim", type=int, default=512, help="(%(default)s)")
    parser.add_argument("--heads", type=int, default=8, help="(%(default)s)")
    parser.add_argument("--max-duration", type=float, help="seconds a batch; without it, batches grow to fill the GPU")
    parser.add_argument("--memory-fraction", type=float, default=0.85, help="of the GPU (%(default)s)")
    parser.add_argument("--memory-limit", help="such as 24GiB or v100-32gb; on a CPU, the guard needs one")
    parser.add_argument("--devices", type=int, default=1, help="(%(default)s)")
    parser.add_argument("--workers", type=int, default=4, help="of the DataLoader (%(default)s)")
    args = parser.parse_args(argv)
    if args.heads < 1 or args.dim % args.heads:
        parser.error(f"--dim {args.dim} must be a multiple of --heads {args.heads}.")
    if not (torch.cuda.is_available() or args.memory_limit or args.max_duration):
        parser.error("there is no GPU to fill. Give --memory-limit, such as 4GiB, or --max-duration.")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    pl.seed_everything(0, verbose=False)
    cuts, dataset, features = choose_features(read_utterances(args.cuts))
    alphabet = "".join(sorted({character for cut in cuts for character in cut.supervisions[0].text}))

    sampler = MemoryBucketingSampler(cuts, max_duration=args.max_duration, shuffle=True)
    guard = MemGuard(memory_fraction=args.memory_fraction, memory_limit=args.memory_limit, loss_reduction="mean")
    trainer = pl.Trainer(
        callbacks=[guard],
        use_distributed_sampler=False,
        default_root_dir=args.out,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        precision=choose_precision(),
        max_epochs=args.epochs,
        max_steps=args.steps,
        gradient_clip_val=5.0,
    )
    model = Recognizer(alphabet, features, args.dim, args.layers, args.heads, args.learning_rate)
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=args.workers)
    trainer.fit(model, loader, ckpt_path=args.resume)


if __name__ == "__main__":
    main()
