"""Keeping the Trainer's pass over its DataLoader apart from those that the user's code makes."""

from memguard.patches import Patches
from memguard.sampling.batch_info import CollateWithInfo, point_at_sampler
from memguard.trainer.loaders import Found


class Turn:
    """It is the Trainer's turn while Lightning makes its iterator or fetches from it, and a ``Turn`` begins so.

    A DataLoader has one iterator if its workers persist, and any new pass would reset it. So between turns the loader
    makes iterators with workers of their own, which give plain batches.
    """

    def __init__(self, found: Found, patches: Patches) -> None:
        self._found, self._is_trainers = found, True
        loader = found.loader
        plain = loader.collate_fn
        if isinstance(plain, CollateWithInfo):  # Lightning has asked again, and got the same loader.
            plain = plain.collate_fn
        elif found.workers:
            loader._iterator = None  # Workers of an earlier pass hold a sampler that no guard steers. No public way.
        packing = CollateWithInfo(plain, found.sampler) if found.is_in_dataset else plain
        self._settings = {
            True: {"collate_fn": packing, "persistent_workers": loader.persistent_workers},
            False: {"collate_fn": plain, "persistent_workers": False},
        }
        for name, value in self._settings[True].items():
            patches.set(loader, name, value)

    def is_trainers(self) -> bool:
        return self._is_trainers

    def set(self, *, is_trainers: bool) -> None:
        self._is_trainers, found = is_trainers, self._found
        vars(found.loader).update(self._settings[is_trainers])
        if is_trainers and found.is_in_dataset and not found.workers:
            point_at_sampler(found.loader.dataset)
