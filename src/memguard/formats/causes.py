"""The diagnosed cause of a failure."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "outlier",
    "many_short",
    "batch_too_large",
    "static",
    "fragmentation",
    "leak",
    "held",
    "outside_step",
    "other_process",
    "outside_allocator",
    "host",
    "not_oom",
    "unknown",
]


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    #: What shows it, with the numbers, as whole sentences.
    evidence: str
    #: What to change, as whole sentences.
    remedy: str
    #: For ``unknown``: the causes that the evidence leaves open.
    candidates: tuple[Cause, ...] = ()
    #: The rows of the batch that are to blame.
    culprits: tuple[int, ...] = ()
