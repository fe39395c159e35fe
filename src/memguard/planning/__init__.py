"""The memory model, the budget and the plan. Nothing here imports torch."""
