"""Real Lhotse cuts with made-up lengths, and a dataset for the toy model."""

import copy

import lhotse.lazy
import pytest
import torch
from lhotse import CutSet, MonoCut, SupervisionSegment

from tests.toy import Utterances, collate

HAS_INDEXES = hasattr(lhotse.lazy, "LazyIndexedManifestIterator")
needs_indexes = pytest.mark.skipif(not HAS_INDEXES, reason="needs Lhotse 2")


def make_cuts(sizes):
    def cut(index, frames, tokens):
        supervision = SupervisionSegment(str(index), "r", 0, frames / 100, text="a" * tokens)
        return MonoCut(str(index), 0, frames / 100, 0, supervisions=[supervision])

    return CutSet.from_cuts(cut(index, *size) for index, size in enumerate(sizes))


def lazy_cuts(sizes, folder):
    make_cuts(sizes).to_file(folder / "cuts.jsonl")
    return CutSet.from_jsonl_lazy(folder / "cuts.jsonl")


def resumable_cuts(sizes, folder):
    """Those over which Lhotse's own samplers have a state. From Lhotse 2 on, that takes an index."""
    make_cuts(sizes).to_file(folder / "cuts.jsonl")
    return CutSet.from_file(folder / "cuts.jsonl", **({"indexed": True} if HAS_INDEXES else {}))


def row_of(cut):
    return int(cut.id.split("_")[0])


def is_allowed(constraint, batch):
    """By the constraint's own judgement. One with buckets asserts that the batch is from one of them."""
    constraint = copy.deepcopy(constraint)
    constraint.reset()
    for example in batch:
        constraint.add(example)
    return len(batch) == 1 or not constraint.exceeded()


class FromCuts(torch.utils.data.Dataset):
    def __init__(self, sizes):
        self.utterances = Utterances(sizes)

    def __getitem__(self, cuts):
        return collate([self.utterances[row_of(cut)] for cut in cuts])


class WorkersShare:
    """Gives each DataLoader worker its own part of the cuts."""

    def __init__(self, sizes):
        self.cuts = list(make_cuts(sizes))

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.cuts[worker.id :: worker.num_workers] if worker else self.cuts)


def was_rescued(step):
    """For a step's event in the run log."""
    return bool(step["ooms"] or step["offloaded_bytes"] or step["recomputed_blocks"] or step["pieces"])
