"""The demo's transducer and made-up speech, for the two config examples to train."""

from torch.utils.data import DataLoader

from memguard import MemoryBucketingSampler
from memguard.demo.model import MadeUpSpeech, SmallTransducer


class Task(SmallTransducer):
    def __init__(self, max_duration: float | None = None, plan: str | None = None) -> None:
        super().__init__(joint_dim=64)
        self.speech = MadeUpSpeech(200)
        self.sampler = MemoryBucketingSampler(
            self.speech.cuts, max_duration=max_duration, plan=plan, num_buckets=3, shuffle=True
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.speech, sampler=self.sampler, batch_size=None)
