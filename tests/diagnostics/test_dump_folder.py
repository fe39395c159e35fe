"""Nothing that befalls a dump costs an earlier one, or the run."""

import os
import resource
import signal
import time

import pytest
import torch

from memguard import load_dump
from memguard.formats.files import DumpFolder, NoRoomError
from tests.cli.evidence import run
from tests.ranks import run_ranks
from tests.toy import Toy, collate, dumps, fit, loader, too_many


def fails_every_batch():
    """Each batch is shorter than the last, so none is split ahead."""
    return Toy(spike=too_many(3, "forward")), loader([(200 - row, 5) for row in range(64)])


def test_plain_torch_opens_a_dump(tmp_path):
    fit(tmp_path, *fails_every_batch())
    document = torch.load(dumps(tmp_path)[0], weights_only=True)
    assert (document["format"], document["version"], document["signature"]["batch_size"]) == ("memguard-dump", 1, 8)
    assert b"memguard." not in dumps(tmp_path)[0].read_bytes().replace(b"memguard.py", b"")


def test_the_first_dumps_are_kept(tmp_path, capsys):
    guard = fit(tmp_path, *fails_every_batch(), guard={"max_dumps": 3})
    assert [load_dump(path).incident.step for path in dumps(tmp_path)] == [0, 1, 2]
    assert guard.stats.offloads == 8
    assert "has reached max_dumps=3" in capsys.readouterr().out


def test_near_the_cap_on_bytes_the_batch_is_left_out(tmp_path, capsys):
    fit(tmp_path, *fails_every_batch(), guard={"max_dump_bytes": "110KiB"})
    assert sum(path.stat().st_size for path in dumps(tmp_path)) <= 110 * 1024
    assert [load_dump(path).batch is None for path in dumps(tmp_path)][:2] == [False, True]
    assert "without the batch" in capsys.readouterr().out


def test_metadata_leaks_no_audio_or_text(tmp_path, capsys):
    class Chatty(Toy):
        def training_step(self, batch, batch_idx):
            try:
                return self.loss(batch)
            except torch.OutOfMemoryError as error:
                raise RuntimeError(f"failed on {batch['text']}") from (error if batch_idx % 2 else None)

    def with_text(items):
        batch = collate(items)
        batch["features"].fill_(0.3141)
        return {**batch, "text": ["my secret is swordfish"] * len(items)}

    data = torch.utils.data.DataLoader(fails_every_batch()[1].dataset, batch_size=8, collate_fn=with_text)
    fit(tmp_path, Chatty(spike=too_many(3, "forward")), data, guard={"dump_contents": "metadata"})
    written = [capsys.readouterr().out, run("inspect", tmp_path, "--json").stdout, run("report", tmp_path).stdout]
    written = b"".join([*map(str.encode, written), *(path.read_bytes() for path in (tmp_path / "memguard").iterdir())])
    assert len(dumps(tmp_path)) == 8
    assert b"swordfish" not in written
    assert torch.full((2,), 0.3141).numpy().tobytes() not in written


def trains_on_a_full_disk(rank, folder):
    class Filling(Toy):
        def on_train_batch_end(self, *_):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))

    model = Filling(spike=too_many(3, "forward"))
    fit(folder, model, fails_every_batch()[1])
    return model.times_trained[:64].tolist()


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    (outcome,) = run_ranks(trains_on_a_full_disk, tmp_path, world_size=1)
    assert outcome.value == [1] * 64
    assert "could not write the dump" in outcome.output
    assert sorted(path.name for path in (tmp_path / "memguard").iterdir()) == ["oom-step0-rank0.pt", "run-rank0.jsonl"]
    assert load_dump(dumps(tmp_path)[0]).batch is not None


def is_killed_while_writing(rank, folder):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    DumpFolder(folder, 20, 2**30).write({"batch": torch.ones(2)}, folder / "oom-step1-rank0.pt")


def test_a_kill_in_mid_write(tmp_path):
    folder, path = DumpFolder(tmp_path, 20, 2**30), tmp_path / "oom-step1-rank0.pt"
    folder.write({"batch": torch.zeros(2)}, path)
    assert run_ranks(is_killed_while_writing, tmp_path, world_size=1, may_fail=True)[0].error == "exit -9"
    assert torch.load(path)["batch"].tolist() == [0, 0]
    (draft,) = tmp_path.glob(".draft-*")
    folder.sweep()
    assert draft.exists()
    os.utime(draft, (time.time() - 7200,) * 2)
    folder.sweep()
    assert not draft.exists()


def writes_many(rank, path):
    folder, written = DumpFolder(path, 20, 2**30), []
    for step in range(40):
        try:
            folder.write({"rank": rank}, name := folder.new_path(step // 4, rank))
            written.append(name)
        except NoRoomError:
            pass
    return written


def test_many_ranks_in_one_folder(tmp_path):
    written = [path for outcome in run_ranks(writes_many, tmp_path, world_size=4) for path in outcome.value]
    assert sorted(written) == sorted(tmp_path.glob("oom-*.pt"))
    assert len(written) == pytest.approx(19, abs=1)


def test_two_jobs_that_fail_at_one_step_keep_both_dumps(tmp_path):
    folders = [DumpFolder(tmp_path / "new", 20, 2**30) for _ in range(2)]
    paths = [folder.new_path(3, 0) for folder in folders]
    for job, (folder, path) in enumerate(zip(folders, paths, strict=True)):
        folder.write({"job": job}, path)
    jobs = {path.name: torch.load(path)["job"] for path in (tmp_path / "new").iterdir()}
    assert jobs == {"oom-step3-rank0.pt": 0, "oom-step3-rank0-2.pt": 1}
