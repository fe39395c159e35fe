"""Buckets, the plan, the planner and the place in an epoch. Nothing here imports torch."""
