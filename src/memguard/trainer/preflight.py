"""What can be seen to be wrong before the first step."""

from memguard.diagnostics.diagnosis import static_diagnosis
from memguard.memory.budget import Budget
from memguard.trainer.context import Context
from memguard.trainer.support import step_obstacle
from memguard.units import format_bytes


def warn_at_start(context: Context, budget: Budget) -> None:
    journal, gpu, footprint = context.journal, budget.gpu, context.footprint()
    journal.log.write("footprint", **vars(footprint))
    # A sharding strategy holds a part of this, and knows better which.
    is_whole = context.trainer.world_size == 1 or step_obstacle(context.trainer, "training_step") is None
    if is_whole and footprint.total_bytes > gpu.capacity_bytes - gpu.outside_bytes:
        diagnosis = static_diagnosis(footprint, gpu.capacity_bytes, gpu.outside_bytes)
        headline = f"warning: the model cannot fit (static): {diagnosis.evidence}"
        doubt = "That counts every parameter of the optimizer. Give those that run under no_grad requires_grad=False."
        journal.notice("static", headline, diagnosis.remedy, doubt, by_all_ranks=True)
    elif is_whole and footprint.total_bytes + gpu.foreign_bytes > budget.target_bytes:
        journal.notice(
            "no_room",
            f"warning: {journal.who or 'the gpu '}has no room for batches under memory_fraction={budget.fraction:g} "
            f"({format_bytes(budget.target_bytes)}).",
            f"The model holds {footprint}; {format_bytes(gpu.foreign_bytes)} more is taken.",
            "A memguard sampler will make batches of one. Raise memory_fraction.",
        )
