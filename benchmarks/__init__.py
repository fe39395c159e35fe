"""The commands that print the published figures. ``docs/benchmarks.md`` has the methods."""

import os

# Some imports ask whether there is a GPU, and after the usual way of asking a forked process cannot use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
