import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from memguard.cli.main import app
from memguard.cli.output import BAD_INPUT, NOTHING_FOUND, OK
from memguard.units import GIB
from tests.diagnostics.messages import FRAGMENTED, HOST, oom, traceback


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text(traceback(FRAGMENTED, prefix="[rank3]: "))
    return "train.log"


def explain(*arguments, stdin=None):
    return CliRunner().invoke(app, ["explain", *arguments], input=stdin)


def test_text(log):
    result = explain(log)
    assert result.exit_code == OK
    assert "train.log:4, rank 3: fragmentation" in result.stdout
    assert "expandable_segments:True" in result.stdout


def test_the_guards_own_log_is_not_taken_for_a_run_without_ooms():
    result = explain(str(Path(__file__).parents[1] / "data/release-0.1/run-rank0.jsonl"))
    assert "`memguard report` lists its OOMs" in result.stderr


def test_json_of_a_file_and_standard_input(log):
    result = explain(log, "-", "--json", stdin=traceback(HOST, "RuntimeError"))
    first, second = json.loads(result.stdout)
    assert [first[key] for key in ("log", "line", "rank", "cause")] == [log, 4, 3, "fragmentation"]
    assert first["figures"]["requested_bytes"] == 3 * GIB
    assert [second[key] for key in ("log", "rank", "cause", "candidates")] == ["<stdin>", None, "host", []]


@pytest.mark.parametrize(("flags", "output"), [([], "No out-of-memory error found.\n"), (["--json"], "[]\n")])
def test_a_clean_log(flags, output):
    result = explain("-", *flags, stdin="step 1\n")
    assert (result.exit_code, result.stdout) == (NOTHING_FOUND, output)


@pytest.mark.parametrize("unreadable", ["missing.log", "."])
def test_an_unreadable_log_does_not_stop_the_rest(log, unreadable):
    result = explain(unreadable, log)
    assert result.exit_code == BAD_INPUT
    assert f"'{unreadable}'" in result.output
    assert "fragmentation" in result.output


def test_many_errors_are_counted_not_shown():
    output = explain("-", "--limit", "2", stdin=traceback(oom()) * 4 + traceback(FRAGMENTED)).stdout
    assert output.count("Evidence") == 2
    assert "5 in all: 4 unknown, 1 fragmentation." in output
    assert "3 not shown" in output


def test_log_text_stays_text():
    output = explain("-", stdin="[bold]x[/]\x07\u202e CUDA error: out of memory").stdout
    assert r"[bold]x[/]\x07\u202e" in output


def test_a_gzip_pipe_is_read_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "memguard", "explain", "-", "--json"]
    result = subprocess.run(command, input=gzip.compress(oom().encode("utf-16")), capture_output=True, check=True)
    assert [finding["cause"] for finding in json.loads(result.stdout)] == ["unknown"]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "lhotse", "pytorch_lightning"}
