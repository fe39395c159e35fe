"""Release 0.1 stays usable: its files open and resume, and its interface only gains.

The files in ``data/release-0.1`` were written by that release with the model and data below, so neither may change.
``interface.json`` holds what the functions ``public_names``, ``commands``, ``json_keys`` and ``written_keys`` gave.

Those in ``data/commit-01da5f3`` were written by the last commit that ran a failed step again, and only the folders in
their tracebacks were taken out. ``printed.json`` holds what its commands made of them, and ``resumed.json`` what
``resume``, its samplers and its uninterrupted runs gave.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch
import typer
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader

import memguard
from memguard import Guard, MemGuard, MemoryBatchSampler, MemoryBucketingSampler, load_dump
from memguard.cli.main import app
from tests.cli.evidence import run_json
from tests.sampling.data import FromCuts, make_cuts, row_of
from tests.toy import ROOMY, Utterances, collate, loader, pl, trainer

RELEASE = Path(__file__).parent / "data/release-0.1"
LATER = Path(__file__).parent / "data/commit-01da5f3"
SIZES = [(20 + row * 37 % 80, 2 + row * 11 % 13) for row in range(200)]
ROWS = list(range(len(SIZES)))
LIMIT = "1MiB"
OUTLIER = 7
#: Both are changed so that the defaults give an endless GPU's result, and lose no example.
NEW_DEFAULTS = {("MemGuard", "on_oom"): "'auto'", ("MemGuard", "set_aside"): "False"}


class Model(pl.LightningModule):
    """Needs 128 bytes for each padded frame and token."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained = []

    def training_step(self, batch, batch_idx):
        torch.empty(*batch["features"].shape[:2], batch["tokens"].shape[1], 128, dtype=torch.uint8)
        return (self.weight * batch["feature_lens"]).mean()

    def on_train_batch_start(self, batch, batch_idx):
        self.trained += map(int, batch["ids"])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trained"] = list(self.trained)

    def on_load_checkpoint(self, checkpoint):
        self.trained = list(checkpoint["trained"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def make_sampler(kind, sizes=SIZES, **options):
    options |= {"shuffle": True, "num_buckets": 3, "buffer_size": 80}
    if kind == "indices":
        return MemoryBatchSampler(*zip(*sizes, strict=True), **{"max_frames": 900} | options)
    return MemoryBucketingSampler(make_cuts(sizes), **{"max_duration": 9} | options)


def make_loader(kind, sizes=SIZES):
    sampler = make_sampler(kind, sizes)
    if kind == "indices":
        return loader(sizes, batch_sampler=sampler)
    if kind == "cuts":
        return DataLoader(FromCuts(sizes), sampler=sampler, batch_size=None)
    return DataLoader(IterableDatasetWrapper(FromCuts(sizes), sampler), batch_size=None, num_workers=1)


def rows_of(batches):
    return [[item if isinstance(item, int) else row_of(item) for item in batch] for batch in batches]


def fit_with_every_event(folder):
    """Returns the guard, and the names of the metrics that it logged."""
    sizes = SIZES[:120]
    sizes[OUTLIER] = 50, 4000
    guard, logger = MemGuard(memory_limit=LIMIT, max_offload_bytes=2**21), pl.loggers.CSVLogger(folder)
    trainer(folder, guard, logger=logger, log_every_n_steps=1).fit(Model(), make_loader("cuts", sizes))
    return guard, Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")


def arguments_of(function):
    """Each as its name and its default's repr, with its position unless it is keyword-only."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    return {
        p.name: [None if p.kind is p.KEYWORD_ONLY else position, None if p.default is p.empty else repr(p.default)]
        for position, p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def public_names(names):
    """The arguments of each dotted name, or None for an attribute."""
    found = {}
    for name in names:
        owner, _, member = name.partition(".")
        value = getattr(memguard, owner)
        if member and member not in getattr(value, "__dataclass_fields__", ()):
            value = getattr(value, member)
        elif member:
            value = None
        is_called = callable(value) and name not in ("MemGuardError", "Dump")
        found[name] = arguments_of(value) if is_called else None
    return found


def commands():
    return {
        name: {
            " ".join(p.opts) if p.opts[0][0] == "-" else str(i): str(p.default) for i, p in enumerate(command.params)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def key_paths(value, path=""):
    if isinstance(value, list | tuple):
        return {found for item in value for found in key_paths(item, path)}
    if isinstance(value, dict) and not path.endswith(("versions.", "causes.", "batch.")):
        return {found for key, item in value.items() for found in (path + key, *key_paths(item, f"{path}{key}."))}
    return set()


def json_keys(command, folder):
    arguments = {
        "explain": [RELEASE / "train.log"],
        "export": [RELEASE, "-o", folder / "plan.json"],
        "inspect": [RELEASE],
        "replay": [RELEASE / "oom-outlier.pt", "--model", f"{__name__}:Model"],
        "report": [RELEASE, "-o", folder / "report.html"],
    }
    return key_paths(run_json(command, *arguments[command]))


def written_keys(folder):
    guard, metrics = fit_with_every_event(folder)
    events = map(json.loads, (folder / "memguard/run-rank0.jsonl").read_text().splitlines())
    return {
        "run log": key_paths([{event["event"]: event} for event in events]),
        "dump": key_paths([torch.load(path, weights_only=True) for path in folder.glob("memguard/oom-*.pt")]),
        "metrics": {name for name in metrics if name.startswith("memguard/")},
        "stats": set(dataclasses.asdict(guard.stats)),
        "table": key_paths(dataclasses.asdict(guard.table()[0])),
    }


def assert_holds(now, old):
    if isinstance(old, dict):
        for key in old:
            assert_holds(now[key], old[key])
    elif isinstance(old, list):
        for pair in zip(now, old, strict=True):
            assert_holds(*pair)
    else:
        assert now == pytest.approx(old)


def resume(folder, loop, kind, limit):
    """Train the rest of a checkpoint's epoch. Returns the guard, the model, and the rows of the first batch."""
    path, model, sizes = LATER / f"{loop}-{kind}-{limit}.ckpt", Model(), []
    saved = torch.load(path, weights_only=True)
    if loop == "lightning":
        guard = MemGuard(memory_limit=limit)
        counter = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *args: sizes.append(len(args[2]["ids"])))
        trainer(folder, guard, counter).fit(model, make_loader(kind), ckpt_path=path)
    else:
        model.load_state_dict(saved["state_dict"])
        model.on_load_checkpoint(saved)
        optimizer = model.configure_optimizers()
        with Guard(model, optimizer, memory_limit=limit, dump_dir=folder) as guard:
            guard.load_state_dict(saved["guard"])
            sizes += plain_steps(guard, model, optimizer, make_loader(kind))
    return guard, model, model.trained[len(saved["trained"]) :][: sizes[0]]


def plain_steps(guard, model, optimizer, data):
    for batch in guard.batches(data):
        model.on_train_batch_start(batch, 0)
        guard.backward(batch, lambda batch: model.training_step(batch, 0))
        optimizer.step()
        optimizer.zero_grad()
        yield len(batch["ids"])


@pytest.fixture(scope="module")
def released():
    return json.loads((RELEASE / "interface.json").read_text())


def test_public_names_arguments_and_defaults(released):
    for name, arguments in public_names(released["names"]).items():
        old = released["names"][name] or {}
        for argument, (position, default) in old.items():
            assert argument in arguments, f"{name} lost {argument}"
            assert position in (None, arguments[argument][0]), f"{name} moved {argument}"
            assert default is None or arguments[argument][1] in (default, NEW_DEFAULTS.get((name, argument), default))
        required = [argument for argument, (_, default) in (arguments or {}).items() if default is None]
        assert set(required) <= set(old), f"{name} needs a new argument"


def test_commands_and_flags(released):
    now = commands()
    for name, flags in released["commands"].items():
        assert flags.items() <= now[name].items()


@pytest.mark.parametrize("command", ["explain", "export", "inspect", "replay", "report"])
def test_json_keys(released, tmp_path, command):
    assert set(released["json"][command]) - json_keys(command, tmp_path) == set()


def test_keys_of_the_log_the_dump_and_the_metrics(released, tmp_path):
    now = written_keys(tmp_path)
    assert [(part, key) for part, keys in released["written"].items() for key in keys if key not in now[part]] == []


def test_a_dump_opens():
    dump = load_dump(RELEASE / "oom-outlier.pt")
    (row,) = dump.culprits
    assert (dump.diagnosis.cause, dump.signature.tokens, dump.batch["ids"][row]) == ("outlier", 400, str(OUTLIER))
    assert torch.equal(dump.batch["features"][row, :50], FromCuts([(50, 400)] * 8).utterances[OUTLIER][0])


@pytest.mark.parametrize(("command", "printed"), [("report", "report.json"), ("export", "plan-cuts.json")])
def test_a_run_log_gives_the_same_figures(tmp_path, command, printed):
    assert_holds(run_json(command, RELEASE, "-o", tmp_path / "out"), json.loads((RELEASE / printed).read_text()))


@pytest.mark.parametrize("kind", ["cuts", "indices"])
def test_a_plan_gives_the_same_batch_sizes(released, kind):
    sampler = make_sampler(kind, [(90, 12)] * 40, plan=RELEASE / f"plan-{kind}.json")
    assert max(map(len, sampler)) == released["planned size"][kind]


@pytest.mark.parametrize("kind", ["cuts", "indices"])
def test_a_samplers_state_resumes(kind):
    saved, sampler = torch.load(RELEASE / f"sampler-{kind}.pt", weights_only=True), make_sampler(kind)
    sampler.load_state_dict(saved["state"])
    assert 0 < len(saved["drawn"]) < len(ROWS)
    assert sorted(saved["drawn"] + [row for batch in rows_of(sampler) for row in batch]) == ROWS


@pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with")
@pytest.mark.parametrize("kind", ["cuts", "indices", "cuts-in-worker"])
def test_a_checkpoint_resumes_mid_epoch(tmp_path, kind):
    model, guard = Model(), MemGuard(memory_limit=LIMIT)
    trainer(tmp_path, guard).fit(model, make_loader(kind), ckpt_path=RELEASE / f"{kind}.ckpt")
    assert 0 < guard.stats.examples < len(ROWS)
    assert sorted(model.trained) == ROWS
    assert guard.stats.ooms == 0


@pytest.fixture(scope="module")
def printed():
    return json.loads((LATER / "printed.json").read_text())


@pytest.fixture(scope="module")
def resumed():
    return json.loads((LATER / "resumed.json").read_text())


@pytest.mark.parametrize(
    ("name", "cause", "culprits"),
    [("outlier", "outlier", ["7"]), ("split", "batch_too_large", []), ("offloaded", "batch_too_large", [])],
)
def test_a_later_dump_holds_its_batch(name, cause, culprits):
    dump = load_dump(LATER / f"oom-{name}.pt")
    ids, batch = dump.batch["ids"], dump.batch
    sizes = zip(batch["feature_lens"].tolist(), batch["token_lens"].tolist(), strict=True)
    expected = collate([Utterances([size] * len(ROWS))[int(row)] for row, size in zip(ids, sizes, strict=True)])
    assert (dump.diagnosis.cause, [ids[row] for row in dump.culprits]) == (cause, culprits)
    assert (dump.signature.batch_size, dump.signature.frames) == expected["features"].shape[:2]
    assert all(torch.equal(batch[key], expected[key]) for key in ("features", "tokens"))


@pytest.mark.parametrize("name", ["outlier", "split", "offloaded", "metadata"])
def test_a_later_dump_shows_the_same_facts(printed, monkeypatch, name):
    monkeypatch.chdir(LATER)
    assert_holds(run_json("inspect", f"oom-{name}.pt"), printed[name])


def test_a_log_of_splits_and_offloads_gives_the_same_figures(printed, tmp_path):
    assert_holds(run_json("report", LATER, "-o", tmp_path / "report.html"), printed["report"])
    assert_holds(run_json("export", LATER, "-o", tmp_path / "plan.json"), printed["export"])


@pytest.mark.parametrize("kind", ["cuts", "indices"])
def test_a_later_plan_gives_the_same_batches(resumed, kind):
    assert rows_of(make_sampler(kind, plan=LATER / f"plan-{kind}.json")) == resumed[f"plan-{kind}"]


@pytest.mark.parametrize("kind", ["cuts", "indices"])
def test_a_later_samplers_state_gives_the_same_batches(resumed, kind):
    saved, sampler = torch.load(LATER / f"sampler-{kind}.pt", weights_only=True), make_sampler(kind)
    sampler.load_state_dict(saved["state"])
    batches = rows_of(sampler)
    assert batches == resumed[f"sampler-{kind}"]
    assert sorted(saved["drawn"] + [row for batch in batches for row in batch]) == ROWS


@pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with")
@pytest.mark.parametrize(
    ("loop", "kind", "limit"),
    [
        *(("lightning", kind, LIMIT) for kind in ("cuts", "indices", "cuts-in-worker")),
        *(("plain", kind, LIMIT) for kind in ("cuts", "indices")),
        ("lightning", "cuts", ROOMY),
        ("plain", "indices", ROOMY),
    ],
)
def test_a_later_checkpoint_goes_on_with_the_next_batch(resumed, tmp_path, loop, kind, limit):
    guard, model, first = resume(tmp_path, loop, kind, limit)
    expected = resumed[f"{loop}-{kind}-{limit}"]
    assert first == expected["first"]
    assert sorted(model.trained) == ROWS
    assert guard.stats.ooms == 0
    if limit == ROOMY:  # Where memory is short, later batches follow what this release measures.
        assert (model.trained, model.weight.item()) == (expected["trained"], pytest.approx(expected["weight"]))
