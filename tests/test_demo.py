import json
import shlex
from itertools import combinations

import pytest
import torch
from typer.testing import CliRunner

from memguard.cli.main import app
from memguard.demo import story
from memguard.demo.model import transducer_loss


def by_every_alignment(logits, tokens):
    log_probs, frames = logits.log_softmax(-1), len(logits)
    moves = frames + len(tokens)
    paths = []
    for emissions in combinations(range(moves - 1), len(tokens)):  # The last move is always a blank.
        frame = position = score = 0
        for move in range(moves):
            emits = move in emissions
            score = score + log_probs[frame, position, tokens[position] if emits else 0]
            frame, position = frame + (not emits), position + emits
        paths.append(score)
    return -torch.stack(paths).logsumexp(0)


def test_the_loss_and_its_gradient_sum_over_all_alignments():
    torch.manual_seed(0)
    lengths = [(5, 3), (2, 4), (1, 2), (4, 0)]
    logits, tokens = (3 * torch.randn(4, 5, 5, 6, dtype=torch.float64)).requires_grad_(), torch.randint(1, 6, (4, 4))
    losses = transducer_loss(logits, tokens, *torch.tensor(lengths).T)
    expected = torch.stack([by_every_alignment(logits[n, :t], tokens[n, :u]) for n, (t, u) in enumerate(lengths)])

    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), logits), torch.autograd.grad(expected.sum(), logits))


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.setattr(story, "_CUTS", 120)
    monkeypatch.setattr(story, "_EPOCHS", 2)
    return lambda: CliRunner().invoke(app, ["demo", "--out", str(tmp_path / "a folder")])


def test_tells_its_story_in_the_folder_of_a_demo_that_failed_as_a_cut_went_untrained(demo, tmp_path, monkeypatch):
    class Forgetful(story.Tally):
        def on_train_end(self, trainer, pl_module):
            self.batches[-1].pop()

    with monkeypatch.context() as patch:
        patch.setattr(story, "Tally", Forgetful)
        failed = demo()
    assert failed.exit_code == 1
    assert "did not end with the weights of a run with room or train every cut once an epoch" in failed.stderr

    result = demo()
    assert result.exit_code == 0
    marks = ["Died at step", "ran out of memory", "Saved", "resized", "All 120 cuts", "bit for bit", "Try next"]
    assert sorted(marks, key=result.stdout.index) == marks
    assert not result.stderr
    commands = [shlex.split(line) for line in result.stdout.splitlines()[-4:]]
    assert [command[1] for command in commands] == ["inspect", "report", "replay", "export"]
    assert (tmp_path / "a folder" / "run-rank0.jsonl").read_text().count('"event":"start"') == 1
    replayed = CliRunner().invoke(app, [*commands[2][1:], "--json"])
    assert (replayed.exit_code, json.loads(replayed.stdout)["fits"]) == (0, False)


def test_fails_when_nothing_runs_out_of_memory(demo, monkeypatch):
    measure = story._measure_limit
    monkeypatch.setattr(story, "_measure_limit", lambda *args: 4 * measure(*args))
    result = demo()
    assert result.exit_code == 1
    assert "the unguarded run did not run out of memory" in result.stderr


def test_leaves_the_evidence_of_a_real_run_alone(demo, tmp_path):
    dump = tmp_path / "a folder" / "oom-step7-rank0.pt"
    dump.parent.mkdir()
    dump.touch()
    result = demo()
    assert (result.exit_code, dump.exists()) == (2, True)
    assert "not a demo" in result.stderr
