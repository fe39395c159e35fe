"""The demo's transducer and made-up speech, for the two config examples to train."""

from torch.utils.data import DataLoader

from memguard import MemoryBucketingSampler
from memguard.demo.corpus import NamedBatches, make_cuts
from memguard.demo.model import SmallTransducer


class Task(SmallTransducer):
    def __init__(self, max_duration: float | None = None, plan: str | None = None) -> None:
        super().__init__(joint_dim=64)
        self.sampler = MemoryBucketingSampler(
            make_cuts(200), max_duration=max_duration, plan=plan, num_buckets=3, shuffle=True
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(NamedBatches(), sampler=self.sampler, batch_size=None)
