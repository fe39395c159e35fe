"""Real dumps, and ways to run the commands that read them."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from memguard.cli.main import app
from tests.toy import Toy, dumps, fit, lengths, loader

HOSTILE = "[bold red]<script>alert(1)</script>[/]\x1b[2J"
CULPRIT = 37


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"}, catch_exceptions=False)


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def imported_by(*arguments):
    """The packages that a command loads, in a process of its own."""
    script = (
        "import sys; from memguard.cli.main import app\n"
        "assert not app(sys.argv[1:], standalone_mode=False)\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    result = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def dump_outlier(folder, model=None, **guard):
    """Row 5 of the fifth batch has a transcript far too long for its audio, and fails even alone."""
    sizes = lengths(48)
    sizes[CULPRIT] = 100, 900
    fit(folder, model or Toy(optimizer="adam"), loader(sizes), limit="12MiB", guard=guard)
    return dumps(folder)[0]


class Named(Toy):
    """Its batches have transcripts, and ids that are markup."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        ids = [f"{name}|{HOSTILE}" for name in batch["ids"]]
        return batch | {"ids": ids, "text": [f"said {name}" for name in ids]}

    def on_train_batch_start(self, batch, batch_idx):
        pass

    def loss(self, batch):
        return super().loss(batch | {"ids": [name.partition("|")[0] for name in batch["ids"]]})
