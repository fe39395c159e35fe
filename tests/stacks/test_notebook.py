"""In a real Jupyter kernel, where rich draws by another route and a cell is often run twice."""

from pathlib import Path

import pytest

CELL = """
trainer({folder!r}, guard).fit(Toy(spike=too_many(3, "forward")), loader(lengths(8)))
print("rescues:", guard.stats.offloads)
"""


@pytest.fixture
def run_cell():
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import run_kernel

    with run_kernel(cwd=Path(__file__).parents[2]) as client:

        def run(code):
            messages = []
            reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)["content"]
            assert reply["status"] == "ok", reply
            contents = [message["content"] for message in messages]
            return "".join(part.get("text") or part.get("data", {}).get("text/plain", "") for part in contents)

        yield run


@pytest.mark.slow
def test_a_cell_shows_the_oom_and_the_summary_and_can_be_run_again(tmp_path, run_cell):
    run_cell("from tests.toy import *; guard = MemGuard(memory_limit=ROOMY)")
    for count in (1, 2):
        shown = run_cell(CELL.format(folder=str(tmp_path)))
        assert shown.count("ran out of memory in forward") == 1
        assert "The peak was" in shown
        assert f"rescues: {count}" in shown
