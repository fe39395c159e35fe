"""The arms of the comparison, and what the tables call them."""

MEMGUARD, UNGROUPED, EXPANDABLE = "memguard", "memguard-ungrouped", "memguard-expandable"
MAX_DURATION, QUADRATIC, HALVING = "max_duration", "quadratic_duration", "halving"
OOMPTIMIZER_1D, OOMPTIMIZER_2D = "oomptimizer-1d", "oomptimizer-2d"
#: memguard's first steps, which its arms go on from.
GROWTH = "growth"

LABELS = {
    MEMGUARD: "memguard",
    UNGROUPED: "memguard, no token groups",
    EXPANDABLE: "memguard, peers' allocator",
    MAX_DURATION: "max_duration",
    QUADRATIC: "quadratic_duration",
    OOMPTIMIZER_1D: "OOMptimizer-style 1D†",
    OOMPTIMIZER_2D: "OOMptimizer-style 2D†",
    HALVING: "Composer-style halving†",
}
GUARDED = (MEMGUARD, UNGROUPED, EXPANDABLE)

CAVEAT = (
    "† Re-implemented from a description, not the original code. "
    "A card capped at v100-32gb has a V100's size, not its speed."
)
