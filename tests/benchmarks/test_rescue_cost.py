import json

import pytest

from benchmarks import rescue

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", rescue.MODELS)
def test_the_benchmark_recomputes_only_what_does_not_fit(capsys, model):
    small = "--tiny --room 24MiB --multiples 2 --shares 0.9 --repeats 1 --steps 2"
    rescue.main([*small.split(), "--models", model])
    large, fitting = map(json.loads, capsys.readouterr().out.splitlines())
    assert (large["later_recomputes"], large["later_offloads"], large["gradient_error"]) == (1, 0, 0)
    assert (fitting["recomputes"], fitting["offloads"]) == (0, 0)
