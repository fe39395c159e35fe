import json

import pytest

from benchmarks import offload

pytestmark = pytest.mark.slow


def test_the_benchmark_moves_tensors_only_for_what_does_not_fit(capsys):
    offload.main(["--tiny"])
    result = json.loads(capsys.readouterr().out)
    assert result["gpu_bound"]["moved_gib"] == result["host_bound"]["moved_gib"] == 0
    too_large, longest = result["1.5_times_the_gpu"], result["longest_utterance"]
    assert too_large["warm"]["moved_gib"] > 0
    assert too_large["warm_by_retry_alone"]["ooms"] > 0
    assert longest["offloaded"]["trained_seconds"] > longest["unarmed"]["trained_seconds"]
