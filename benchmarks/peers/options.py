"""The command-line options that the comparison and the hostile run share."""

import argparse
import subprocess
from pathlib import Path

from benchmarks.peers.cases import CASES, TINY_LIMIT, Setting, corpus_of
from benchmarks.peers.isolation import Isolation
from benchmarks.peers.store import Store


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the folder for results and the peers' tuning")
    parser.add_argument("--lengths", help="a frames,tokens CSV in place of the built-in distribution")
    parser.add_argument("--divide-tokens", type=positive, default=1, help="3 for a file that counts characters")
    parser.add_argument("--longest", type=positive, default=40, help="leave out utterances of more seconds than this")
    parser.add_argument("--cudnn-attention", action="store_true", help="allow that kernel, as torch does by default")
    parser.add_argument("--commit", help="what to record as the commit; by default git is asked")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and corpus, under the CPU meter")


def setting_of(case: str, args: argparse.Namespace, *, frozen: bool = False) -> Setting:
    model, lengths, limit = CASES[case]
    setting = Setting(
        case,
        model,
        lengths=args.lengths or lengths,
        memory_limit=TINY_LIMIT if args.tiny else limit,
        divide_tokens=args.divide_tokens,
        longest_seconds=args.longest,
        cudnn_attention=args.cudnn_attention,
        tiny=args.tiny,
        frozen=frozen,
    )
    corpus_of(setting)  # Refuses bad lengths before any time is spent.
    return setting


def open_folder(args: argparse.Namespace, setting: Setting) -> tuple[Store, Isolation]:
    args.out.mkdir(parents=True, exist_ok=True)
    store = Store(args.out)
    return store, Isolation(setting.device, store.log)


def commit_of(args: argparse.Namespace) -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return args.commit or subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise ValueError("git cannot name the commit here. Give --commit.") from None
