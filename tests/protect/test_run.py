"""``memguard run``, in real processes."""

import json
import signal
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from memguard import load_dump
from memguard.cli.main import app
from tests.protect.scripts import MEMGUARD_RUN, compare, final_stats, run, start, write

TRAIN, LIMIT = str(Path(__file__).with_name("train.py")), "3MiB"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def dumps(folder):
    return [load_dump(path).incident for path in sorted((folder / "memguard").glob("oom-*.pt"))]


def logs(folder):
    return sorted(path.name for path in folder.rglob("run-*.jsonl"))


def test_a_plain_loop_with_spawned_workers(tmp_path):
    output = compare(tmp_path, LIMIT, TRAIN, "workers")
    assert [(each.step, each.signature.frames) for each in dumps(tmp_path)] == [(5, 300)]
    assert logs(tmp_path) == ["run-rank0.jsonl"]
    assert output.count("7 steps") == output.count("1 recomputed") == 1


@pytest.mark.parametrize(
    "command", [(TRAIN, "spawn"), (TRAIN, "fork"), (*TORCHRUN, TRAIN)], ids=["spawn", "fork", "run"]
)
def test_two_ranks_of_which_one_overflows(tmp_path, command):
    compare(tmp_path, LIMIT, *command)
    assert [(each.rank, each.step) for each in dumps(tmp_path)] == [(1, 5)]
    assert [final_stats(tmp_path, rank)["recomputes"] for rank in (0, 1)] == [0, 1]


def test_a_rank_that_cannot_be_saved_says_why(tmp_path):
    output = run(tmp_path, *MEMGUARD_RUN, "--memory-limit=1MiB", "--on-oom", "raise", TRAIN, "spawn", code=1)
    assert 'Raising it, as on_oom="raise".' in output
    assert dumps(tmp_path)[0].step == 0


@pytest.mark.slow
def test_accelerates_launcher_for_one_process(tmp_path):
    pytest.importorskip("accelerate")
    compare(tmp_path, LIMIT, "-m", "accelerate.commands.launch", "--cpu", TRAIN)
    assert final_stats(tmp_path)["recomputes"] == 1


@pytest.mark.slow
def test_the_ranks_that_lightning_starts(tmp_path):
    script = """
        import torch
        from tests import deep, ranks, toy

        model = deep.Deep(layers=6)
        data = toy.loader(deep.sizes_with_a_long_batch(), deep.BATCH_SIZE)
        toy.trainer(".", use_distributed_sampler=False, **ranks.ddp()).fit(model, data)
        if model.global_rank == 0:
            torch.save(model.state_dict(), "weights.pt")
    """
    compare(tmp_path, "1.5MiB", write(tmp_path, script))
    assert all(final_stats(tmp_path, rank)["recomputes"] >= 1 for rank in (0, 1))


def test_one_line_of_python_reaches_the_ranks(tmp_path):
    script = f"""
        import os, torch, memguard
        from tests.protect.train import train

        if __name__ == "__main__":
            memguard.protect(memory_limit="{LIMIT}")
            torch.multiprocessing.spawn(train, (2, f"file://{{os.getcwd()}}/store"), 2)
    """
    run(tmp_path, sys.executable, write(tmp_path, script))
    assert final_stats(tmp_path, 1)["recomputes"] == 1


def test_a_shell_script_is_followed_and_an_unrelated_child_is_not(tmp_path):
    script = f"""
        import subprocess, sys, torch
        from tests.protect.train import train

        train()
        subprocess.run([sys.executable, {TRAIN!r}], cwd="child", check=True)
    """
    (tmp_path / "child").mkdir()
    shell = write(tmp_path, f"#!/bin/sh\n{sys.executable} {write(tmp_path, script)}\n", "run.sh")
    (tmp_path / shell).chmod(0o755)
    run(tmp_path, *MEMGUARD_RUN, "--memory-limit", LIMIT, shell)
    assert final_stats(tmp_path)["recomputes"] == 1
    assert [path.name for path in (tmp_path / "child").iterdir()] == ["weights.pt"]


def test_workers_that_call_a_module_with_gradients_on_are_left_alone(tmp_path):
    script = """
        import multiprocessing, torch

        front = torch.nn.Linear(3, 3)

        def features(_):
            return front(torch.ones(3)).detach()

        if __name__ != "__main__":
            features(0)
        else:
            list(torch.utils.data.DataLoader([0], collate_fn=features, num_workers=1, multiprocessing_context="spawn"))
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                pool.map(features, [0])
    """
    run(tmp_path, *MEMGUARD_RUN, "--memory-limit", LIMIT, write(tmp_path, script))
    assert logs(tmp_path) == []


def test_a_pools_worker_that_trains_opens_no_run_unless_it_asks(tmp_path):
    script = f"""
        import concurrent.futures, multiprocessing, memguard
        from tests.protect.train import train

        def train_guarded():
            with memguard.protect(memory_limit="{LIMIT}", dump_dir="asked"):
                train()

        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(train).result()
                pool.submit(train_guarded).result()
    """
    output = run(tmp_path, *MEMGUARD_RUN, "--memory-limit", LIMIT, write(tmp_path, script))
    assert output.count("a pool's worker trains unguarded") == 1
    assert [path.parent.name for path in tmp_path.rglob("run-*.jsonl")] == ["asked"]


@pytest.mark.parametrize(("options", "folder"), [((), "job/memguard"), (("--dump-dir", "out"), "out")])
def test_a_script_that_changes_its_directory_has_one_folder(tmp_path, options, folder):
    script = """
        import os
        from tests.protect.train import train

        os.chdir("job")
        train()
        os.chdir("..")
    """
    (tmp_path / "job").mkdir()
    run(tmp_path, *MEMGUARD_RUN, "--memory-limit", LIMIT, *options, write(tmp_path, script))
    assert {path.parent for name in ("run-*", "oom-*") for path in tmp_path.rglob(name)} == {tmp_path / folder}


def test_a_shell_script_has_its_usual_signals(tmp_path):
    script = write(tmp_path, "yes | true; echo ${PIPESTATUS[0]}", "run.sh")
    assert "run bash run.sh" in run(tmp_path, *MEMGUARD_RUN, script, code=2)
    assert run(tmp_path, *MEMGUARD_RUN, "bash", script) == f"{128 + signal.SIGPIPE}\n"


def test_the_scripts_own_options_win(tmp_path):
    script = """
        import memguard
        from tests.protect.train import train

        memguard.protect(memory_limit="1GiB", dump_dir="own")
        train()
    """
    run(tmp_path, *MEMGUARD_RUN, "--memory-limit", LIMIT, write(tmp_path, script))
    assert [path.parent.name for path in tmp_path.rglob("*.jsonl")] == ["own"]


@pytest.mark.parametrize("name", [("train.py",), ("-m", "train")])
def test_the_script_sees_what_python_would_show_it(tmp_path, name):
    script = """
        import json, sys

        loaded = [name for name in ("torch", "memguard") if name in sys.modules]
        print(json.dumps([sys.argv, sys.path, __name__, __file__, loaded, sys.modules["sitecustomize"].OWN]))
        sys.exit(7)
    """
    write(tmp_path, script)
    (site := tmp_path / "site").mkdir()
    write(site, "OWN = 1", "sitecustomize.py")
    words = (*name, "--help", "-m", "--", "--dump-dir", "a b")
    expected = json.loads(run(tmp_path, sys.executable, *words, code=7, paths=[site]))
    options = ("--dump-snapshot", "--no-recompute", "--max-dumps=3")
    assert json.loads(run(tmp_path, *MEMGUARD_RUN, *options, *words, code=7, paths=[site])) == expected


def test_a_signal_reaches_the_script(tmp_path):
    script = write(tmp_path, "import signal; print('ready', flush=True); signal.pause()")
    with start(tmp_path, *MEMGUARD_RUN, script) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "there is nothing to run"),
        (["missing.py"], "there is no script or command named missing.py"),
        (["--lr", "3", TRAIN], "--lr is not an option of the guard"),
        (["--dump-dir"], "--dump-dir needs a value"),
        (["--memory-fraction", "85", TRAIN], "Did you mean 0.85"),
        (["--keep-batches", TRAIN], "memguard.Guard(model, optimizer, keep_batches=True)"),
    ],
)
def test_wrong_arguments_are_named(words, complaint):
    result = CliRunner().invoke(app, ["run", *words])
    assert result.exit_code == 2
    assert complaint in result.output
