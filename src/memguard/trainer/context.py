"""What the parts of a guarded run share."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from memguard.diagnostics.ledger import Ledger
from memguard.diagnostics.trends import Trends
from memguard.execution.microbatches import Splitter
from memguard.execution.optimizer import footprint_of, without_gradient
from memguard.formats.incident import Footprint, PastStep
from memguard.memory.meter import Meter
from memguard.options import Options
from memguard.patches import Patches
from memguard.sampling.plan_file import PlanFile
from memguard.trainer.archive import Archive
from memguard.trainer.journal import Journal
from memguard.trainer.seam import Seam
from memguard.trainer.skips import Skips


@dataclass
class Context:
    trainer: Any
    options: Options
    patches: Patches
    seam: Seam
    meter: Meter
    splitter: Splitter
    ledger: Ledger
    journal: Journal
    archive: Archive
    skips: Skips
    trends: Trends
    #: The latest batches that fitted whole, by stage.
    history: dict[str, deque[PastStep]] = field(default_factory=dict)
    #: The parameters whose gradients DDP reduces.
    reduced: list[Any] | None = None
    #: One for the run, since workers may outlive a reload of their DataLoader.
    plan_file: PlanFile | None = None
    #: The ids of the parameters that the first backward left without a gradient. None until then.
    unused: set[int] | None = None
    #: How many of the sampler's frames make a second.
    frames_per_second: int | None = None

    def footprint(self) -> Footprint:
        is_fitting = self.trainer.state.fn == "fit"
        return footprint_of(
            self.trainer.lightning_module, self.trainer.optimizers if is_fitting else (), self.unused or ()
        )

    def note_gradients(self) -> None:
        """Call after a backward. Until the first, the footprint is a guess."""
        if self.unused is None:
            self.unused = without_gradient(self.trainer.lightning_module)

    def remember(self, stage: str, step: PastStep) -> None:
        (self.history.get(stage) or self.history.setdefault(stage, deque(maxlen=128))).append(step)
