"""What the sections of the results page write alike."""

from collections.abc import Iterable, Sequence

from benchmarks.peers.store import Row

NONE = "-"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def conditions(run: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    cap = f"capped at {run['memory_limit']}" if run["memory_limit"] else "whole"
    return (
        f"{run['card']}, {cap}; {versions}; commit {run['commit']}. Lengths: {run['lengths']}, up to "
        f"{run['longest_seconds']} s. cuDNN attention {'on' if run['cudnn_attention'] else 'off'}."
    )
