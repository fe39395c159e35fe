import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording, RecordingSet, SupervisionSegment

from examples.conformer_transducer import model, train
from memguard import load_dump
from memguard.demo.model import transducer_loss
from tests.toy import dumps, events

pytestmark = pytest.mark.slow

SMALL = ["--layers=1", "--dim=16", "--heads=2", "--workers=0", "--epochs=1"]
LENGTHS = [(61, 3), (37, 7), (2, 1), (50, 2), (23, 5)]


def recorded(folder, name, seconds, spans, rate=16_000, channels=1):
    """A cut of a new wav file. ``spans`` are (start, duration, text)."""
    path = folder / f"{name}.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, (int(seconds * rate), channels)), rate)
    cut = Recording.from_file(path).to_cut()
    cut.supervisions = [
        SupervisionSegment(f"{name}-{index}", name, start, duration, channel=cut.channel, text=text)
        for index, (start, duration, text) in enumerate(spans)
    ]
    return cut


def manifest(folder, cuts):
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    return str(folder / "cuts.jsonl.gz")


def sentences(folder, count):
    return [recorded(folder, f"plain{n}", 2, [(0, 2, "the quick brown fox jumps")]) for n in range(count)]


def test_trains_on_audio_of_any_kind_through_an_oom(tmp_path, capsys):
    cuts = [
        *sentences(tmp_path, 24),
        recorded(tmp_path, "phone", 1, [(0, 1, "hello")], rate=8000),
        recorded(tmp_path, "stereo", 1, [(0, 1, "both ears")], rate=44_100, channels=2),
        recorded(tmp_path, "meeting", 4, [(0.5, 1, "good morning"), (1.2, 1, "hi"), (3, 1, None)]),
        recorded(tmp_path, "untranscribed", 1, [(0, 1, None)]),
        recorded(tmp_path, "noise", 1, []),
    ]
    limit = ["--memory-limit=6MiB"] if not torch.cuda.is_available() else []
    train.main([manifest(tmp_path, cuts), *SMALL, *limit, "--max-duration=60", f"--out={tmp_path}"])

    assert "Left out 2 of 29 cuts" in capsys.readouterr().out
    [end] = events(tmp_path, "end")
    assert (end["examples"], end["skipped_examples"], end["failed"]) == (28, 0, False)
    if limit:
        assert end["ooms"] > 0
        assert load_dump(dumps(tmp_path)[0]).batch["inputs"].shape[1:] == (200, 80)


def test_runs_as_a_script_on_precomputed_features(tmp_path):
    extractor = Fbank(FbankConfig(num_filters=24))
    with NumpyFilesWriter(tmp_path / "features") as storage:
        cuts = [cut.compute_and_store_features(extractor, storage) for cut in sentences(tmp_path, 6)]
    for audio in tmp_path.glob("*.wav"):
        audio.unlink()
    options = [*SMALL, "--workers=1", "--memory-limit=2GiB"]
    subprocess.run([sys.executable, train.__file__, manifest(tmp_path, cuts), *options], cwd=tmp_path, check=True)

    assert events(tmp_path / "exp", "end")[0]["examples"] == 6
    [checkpoint] = (tmp_path / "exp").rglob("*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["hyper_parameters"]["features"] == 24


def test_says_what_is_wrong_with_a_manifest(tmp_path):
    silent = recorded(tmp_path, "silent", 1, [])
    RecordingSet.from_recordings([silent.recording]).to_file(tmp_path / "recordings.jsonl")
    (tmp_path / "broken.jsonl").write_text("not json")
    problems = {
        tmp_path / "missing.jsonl": "is not a file",
        tmp_path / "broken.jsonl": "is not a Lhotse cuts manifest",
        tmp_path / "recordings.jsonl": "holds Recordings, not cuts",
        manifest(tmp_path, [silent]): "has no cut with text",
    }
    for path, problem in problems.items():
        with pytest.raises(SystemExit, match=problem):
            train.main([str(path), "--max-duration=10"])


def network_and_batch(device="cpu"):
    torch.manual_seed(0)
    network = model.Transducer(model.Conformer(features=6, dim=8, layers=2, heads=2, dropout=0), vocabulary=9)
    frames, tokens = torch.tensor(LENGTHS).T
    batch = torch.randn(5, 61, 6), frames, torch.randint(1, 9, (5, 7)), tokens
    return network.to(device), [each.to(device) for each in batch]


def loss_and_gradients(network, batch):
    loss = network(*batch)
    return loss, torch.autograd.grad(loss, list(network.parameters()))


def test_padding_does_not_change_the_loss():
    network, (features, feature_lens, tokens, token_lens) = network_and_batch()
    alone = [
        network(features[[row], :frames], feature_lens[[row]], tokens[[row], :width], token_lens[[row]])
        for row, (frames, width) in enumerate(LENGTHS)
    ]
    torch.testing.assert_close(network(features, feature_lens, tokens, token_lens), torch.stack(alone).mean())


@pytest.mark.parametrize(("most_logits", "sizes"), [(10_000, [5]), (2500, [2, 2, 1]), (600, [1, 1, 1, 1])])
def test_keeps_to_what_the_kernel_of_torchaudio_accepts(monkeypatch, most_logits, sizes):
    def strict_kernel(logits, tokens, frame_lens, token_lens, blank, reduction):
        assert (logits.dtype, blank, reduction) == (torch.float32, 0, "none")
        assert {tokens.dtype, frame_lens.dtype, token_lens.dtype} == {torch.int32}
        assert all(each.is_contiguous() for each in (logits, tokens, frame_lens, token_lens))
        assert logits.shape[1:3] == (frame_lens.max(), token_lens.max() + 1)
        assert tokens.shape[1] == token_lens.max()
        assert logits.numel() <= most_logits
        seen.append(len(logits))
        return transducer_loss(logits, tokens, frame_lens, token_lens)

    seen, (network, batch) = [], network_and_batch()
    expected = loss_and_gradients(network, batch)
    monkeypatch.setattr(model, "rnnt_loss", strict_kernel)
    monkeypatch.setattr(model, "MOST_LOGITS", most_logits)

    torch.testing.assert_close(loss_and_gradients(network, batch), expected, rtol=1e-4, atol=1e-4)
    assert seen == sizes


@pytest.mark.cuda
@pytest.mark.skipif(model.rnnt_loss is None, reason="needs torchaudio")
def test_the_two_losses_agree(monkeypatch):
    network, batch = network_and_batch("cuda")
    expected = loss_and_gradients(network, batch)
    monkeypatch.setattr(model, "rnnt_loss", None)
    torch.testing.assert_close(loss_and_gradients(network, batch), expected, rtol=1e-2, atol=1e-2)
