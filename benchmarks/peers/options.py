"""The command-line options that the benchmarks against peers share."""

import argparse
import re
from pathlib import Path

from benchmarks.commands import positive
from benchmarks.networks import MODELS
from benchmarks.peers.cases import BUCKETS, Setting

_TINY_LIMIT = "6MiB"


def case_name(text: str) -> str:
    pattern = f"({'|'.join(MODELS)})-({'|'.join(BUCKETS)})(-compiled)?"
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"{text} is not of the form {pattern}")
    return text


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the folder for results and the peers' tuning")
    parser.add_argument("--librispeech", help="a CSV of frames,tokens, in place of the built-in distribution")
    parser.add_argument("--ami", help="likewise, with characters for tokens")
    parser.add_argument("--hours", type=positive, default=Setting.hours, help="the audio in an epoch")
    parser.add_argument("--memory-limit", help=f"by default v100-32gb, and with --tiny {_TINY_LIMIT}")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and corpus, under the CPU meter")


def setting_of(case: str, args: argparse.Namespace) -> Setting:
    corpus = case.split("-")[1]
    return Setting(
        case,
        lengths=getattr(args, corpus) or corpus,
        memory_limit=args.memory_limit or (_TINY_LIMIT if args.tiny else "v100-32gb"),
        hours=args.hours,
        divide_tokens=3 if corpus == "ami" and args.ami else 1,
        tiny=args.tiny,
    )
