"""transformers' Trainer under real OOMs, against the same Trainer without a guard."""

import gc
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from lhotse.dataset import IterableDatasetWrapper
from lhotse.testing.dummies import dummy_cut, dummy_supervision
from packaging.version import Version
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from memguard import MemGuardError, MemoryBatchSampler, MemoryBucketingSampler, guard_trainer, load_dump
from memguard.patches import Wrapped
from tests.cli.evidence import run, run_json
from tests.ranks import run_ranks
from tests.sampling.data import make_cuts, row_of
from tests.toy import Spike, allocate, assert_nothing_is_left, dumps, events, what_training_left
from tests.trainer.test_rescues import places

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
Trainer, Seq2SeqTrainer = transformers.Trainer, transformers.Seq2SeqTrainer

LIMIT, PAD = "64MiB", 1
#: Both are past ``LIMIT``, and only the first is within its standing reserve.
SPIKE_BYTES, PAST_THE_RESERVE = 72 * 2**20, 256 * 2**20


@pytest.fixture(autouse=True)
def _own_accelerate_state():
    yield
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


def rows(count=16, lengths=(4, 24), vocabulary=100):
    """The first input token names the example."""
    rng = random.Random(0)
    tokens = [[rng.randrange(3, vocabulary) for _ in range(rng.randint(*lengths))] for _ in range(count)]
    return [
        {"input_ids": [index + 3, *ids], "labels": ids[: rng.randint(2, len(ids))]} for index, ids in enumerate(tokens)
    ]


def padded(sequences, value, side="right"):
    return pad_sequence([torch.tensor(row) for row in sequences], True, value, side)


def as_pairs(items):
    ids = padded([item["input_ids"] for item in items], PAD)
    return {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": padded([i["labels"] for i in items], -100),
    }


def as_text(items, side="right"):
    ids = padded([item["input_ids"] for item in items], PAD, side)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": ids.masked_fill(ids == PAD, -100)}


def llama(**options):
    """It divides its loss by ``num_items_in_batch``."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes | {"num_hidden_layers": 1, "pad_token_id": PAD} | options, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


def bart():
    """It takes ``num_items_in_batch`` among its keywords, and ignores it."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=100, d_model=16, max_position_embeddings=64, dropout=0.0, init_std=0.5, **sizes
    )
    return transformers.BartForConditionalGeneration(config)


def run_out(model, when, place="forward", size_bytes=SPIKE_BYTES):
    """A burst of memory in the model's last layer, in batches for which ``when(rows)`` holds."""

    def spike(module, inputs, output):
        size = size_bytes * when(len(output))
        return Spike.apply(output, size * (place == "forward"), size * (place == "backward"))

    model.get_output_embeddings().register_forward_hook(spike)
    return model


def over(most):
    return lambda size: size > most


def make(folder, model, cls=Trainer, collate=None, data=None, extra=None, **arguments):
    defaults = {
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.5,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 6,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    args = transformers.Seq2SeqTrainingArguments(str(folder), **defaults | arguments)
    collate = collate or (as_pairs if model.config.is_encoder_decoder else as_text)
    data = data or rows()
    return cls(model, args, data_collator=collate, train_dataset=data, eval_dataset=data[:8], **extra or {})


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def compare(folder, build, limit=LIMIT, call=lambda trainer: trainer.train().training_loss, guard=None, **options):
    """Without a guard and with one, and assert that nothing differs. Returns the guard's stats."""
    results = []
    for is_guarded in (False, True):
        trainer, calls = make(folder, build(), **options), []
        trainer.model.register_forward_pre_hook(lambda *_, calls=calls: calls.append(None))
        stats = is_guarded and guard_trainer(trainer, memory_limit=limit, **guard or {}).stats
        returned, figures = call(trainer), [logged(trainer, name) for name in ("loss", "grad_norm", "eval_loss")]
        results.append((returned, figures, len(calls), what_training_left(trainer.model)))
    np.testing.assert_equal(results[1], results[0])
    assert (stats.splits, stats.skipped_examples) == (0, 0)
    return stats


def trained_without_guard(folder, model, **options):
    trainer = make(folder, model, **options)
    start = weights(trainer)
    trainer.train()
    return trainer, start


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(**inputs).logits
        return (logits.square().mean(-1) * inputs["attention_mask"]).sum(1).mean()


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = 3 * model(**inputs).loss
        self.accelerator.backward(loss)
        return loss.detach() / 2


def summed_loss(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    return losses / num_items_in_batch


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs).loss).backward()
        return loss.detach()


class Clipping(Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss


CASES = {
    "divides by num_items_in_batch": (llama, {}),
    "ignores num_items_in_batch": (bart, {}),
    "label smoothing": (llama, {"label_smoothing_factor": 0.1}),
    "compute_loss_func": (llama, {"extra": {"compute_loss_func": summed_loss}}),
    "its own compute_loss": (llama, {"cls": OwnLoss}),
    "its own training_step": (llama, {"cls": OwnStep}),
    "a step that calls loss.backward()": (llama, {"cls": OwnBackward}),
    "a step that edits the gradients": (llama, {"cls": Clipping}),
    "bf16": (llama, {"bf16": True}),
    "checkpointing and clipping": (llama, {"gradient_checkpointing": True, "max_grad_norm": 0.1}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_accumulation_that_runs_out_gives_the_unguarded_weights_and_loss(case, tmp_path):
    build, options = CASES[case]
    data = rows(10)  # The first update has two batches, and the second a short one.
    options = {"gradient_accumulation_steps": 2, "data": data, **options}
    stats = compare(tmp_path, lambda: run_out(build(), over(2), "backward"), **options)
    assert (stats.offloads, stats.examples) == (2, 10)
    assert load_dump(dumps(tmp_path)[0]).incident.precision == ("bf16-mixed" if case == "bf16" else "32-true")


def test_wav2vec2_has_its_layers_recomputed(tmp_path):
    """Its group norm takes in the padding. It has dropout and LayerDrop, and masks frames with NumPy's generator."""

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 4}
        convolutions = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 4}
        return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=100, **sizes, **convolutions))

    def as_audio(items):
        audio = [[np.sin(token * n) for token in item["input_ids"] for n in range(16)] for item in items]
        mask = padded([[1] * len(row) for row in audio], 0)
        return {"input_values": padded(audio, 0).float(), "attention_mask": mask, "labels": as_pairs(items)["labels"]}

    arguments = {"collate": as_audio, "data": rows(8), "max_grad_norm": 1, "remove_unused_columns": False}
    assert compare(tmp_path, build, "3MiB", **arguments).recomputes == 2


def test_a_layout_that_is_not_known(tmp_path):
    class Unpacking(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(ids := inputs["open"](), labels=ids).loss

    def build():
        return llama(num_hidden_layers=4, intermediate_size=256, attention_dropout=0.1)

    options = {"cls": Unpacking, "collate": lambda items: {"open": lambda: as_text(items)["input_ids"]}}
    assert compare(tmp_path, build, "3MiB", data=rows(8, (40, 48)), **options).recomputes == 2
    assert {load_dump(path).signature for path in dumps(tmp_path)} == {None}


def test_a_discriminator_that_starts_in_mid_epoch_and_needs_more_than_the_gpu(tmp_path):
    class Adversarial(Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            return outputs.loss + (model.judge(outputs.logits).mean() if self.state.global_step >= 6 else 0)

    def build():
        model = llama()
        model.judge = torch.nn.Sequential(torch.nn.Linear(100, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
        return model

    options = {"cls": Adversarial, "data": rows(40, (40, 40)), "learning_rate": 0.01}
    need_bytes = compare(tmp_path / "roomy", build, **options).peak_allocated_bytes
    assert compare(tmp_path, build, int(need_bytes / 1.4), **options).offloads == 4
    assert min(load_dump(path).incident.step for path in dumps(tmp_path)) == 6


def test_an_optimizer_that_does_not_fit(tmp_path, capsys):
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "data": rows(4, (4, 4)), "per_device_train_batch_size": 1}
    assert compare(tmp_path, lambda: llama(intermediate_size=4096), "3MiB", **options).offloads > 0
    assert "of the optimizer's state stays on the host" in capsys.readouterr().out
    assert places(tmp_path) == []


def bursting(hook, count, size_bytes):
    """Arguments for a run in which the ``count``-th call of a callback's ``hook`` needs ``size_bytes``."""

    class Bursting(transformers.TrainerCallback):
        calls = 0

    def burst(self, *_, **__):
        self.calls += 1
        allocate(size_bytes * (self.calls == count))

    setattr(Bursting, hook, burst)
    options = {"data": rows(8, (6, 6)), "per_device_train_batch_size": 1, "eval_strategy": "epoch"}
    return options | {"extra": {"callbacks": [Bursting]}}


@pytest.mark.parametrize(
    ("hook", "count", "size_bytes"),
    [
        *((hook, 7, SPIKE_BYTES) for hook in ("on_pre_optimizer_step", "on_optimizer_step", "on_step_end")),
        *((hook, 1, PAST_THE_RESERVE) for hook in ("on_train_begin", "on_epoch_end", "on_evaluate")),
    ],
)
def test_a_callback_that_overflows(tmp_path, hook, count, size_bytes):
    stats = compare(tmp_path, llama, **bursting(hook, count, size_bytes))
    assert (stats.ooms, stats.offloads, len(dumps(tmp_path))) == (1, 1, 1)


def test_a_callback_that_outgrows_the_standing_reserve_stops_with_its_dump_and_remedy(tmp_path, capsys):
    trainer = make(tmp_path, llama(), **bursting("on_step_end", 7, PAST_THE_RESERVE))
    guard_trainer(trainer, memory_limit=LIMIT)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert places(tmp_path) == [("train", "outside a step")]
    assert 'offload="always" would help' in capsys.readouterr().out


def test_a_batch_whose_transfer_overflows(tmp_path):
    class Moving(Trainer):
        def _prepare_inputs(self, inputs):
            allocate(SPIKE_BYTES * (self.state.global_step == 6))
            return super()._prepare_inputs(inputs)

    stats = compare(tmp_path, llama, cls=Moving, data=rows(8, (6, 6)), per_device_train_batch_size=1)
    assert (stats.offloads, [load_dump(path).incident.step for path in dumps(tmp_path)]) == (1, [6])


def test_a_scaler_that_skips_the_first_step(tmp_path):
    def train(trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # As fp16=True sets on a GPU.
        trainer.model.lm_head.weight.register_hook(lambda grad: grad if logged(trainer) else grad * torch.inf)
        trainer.train()

    stats = compare(tmp_path, lambda: run_out(llama(), over(2), "backward"), call=train, gradient_accumulation_steps=2)
    assert stats.offloads == 4


def replayed():
    return (model := run_out(llama(), over(2))), lambda batch: model(**batch).loss


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_the_metrics_reach_the_loggers_and_not_the_console(tmp_path, capsys, disable_tqdm):
    class Logger(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            names.update(logs)

    trainer, names = make(tmp_path, llama(), disable_tqdm=disable_tqdm), set()
    trainer.add_callback(Logger())
    guard_trainer(trainer, memory_limit=LIMIT)
    trainer.train()
    lines = [line for line in capsys.readouterr().out.splitlines() if "'loss'" in line]
    assert "memguard/ooms" in names
    assert lines
    assert not any("memguard/" in line for line in lines)


def test_the_dump_its_replay_the_logs_and_the_report(tmp_path):
    model = llama()
    trainer = make(tmp_path, model, gradient_accumulation_steps=2)
    run_out(model, lambda size: size > 2 and trainer.state.global_step == 1)
    guard = guard_trainer(trainer, memory_limit=LIMIT)
    trainer.train()
    incident = load_dump(tmp_path / "memguard/oom-step1-rank0.pt").incident
    assert (incident.stage, incident.step, incident.batch_idx, incident.accumulate_grad_batches) == ("train", 1, 2, 2)
    assert logged(trainer, "memguard/effective_batch_size") == [8, 8]
    assert logged(trainer, "memguard/ooms") == [0, guard.stats.ooms]
    assert events(tmp_path, "end")[0]["steps"] == 4
    assert run("report", tmp_path / "memguard").exit_code == 0
    result = run_json("replay", dumps(tmp_path)[0], "--model", f"{__name__}:replayed")
    assert len(result["smallest_failing"]["rows"]) == 3


def test_a_healthy_run_is_bit_identical_over_several_calls(tmp_path):
    def train(is_guarded):
        trainer = make(tmp_path, llama(attention_dropout=0.2), data=rows(8), eval_strategy="steps", eval_steps=1)
        guard = is_guarded and guard_trainer(trainer) and guard_trainer(trainer, memory_limit=LIMIT)
        losses = [trainer.evaluate()["eval_loss"], trainer.train().training_loss, trainer.train().training_loss]
        return trainer, [*losses, trainer.evaluate()["eval_loss"]], guard

    (reference, expected, _), (trainer, losses, guard) = train(False), train(True)
    assert torch.equal(weights(trainer), weights(reference))
    assert (losses, guard.stats.steps, guard.stats.offloads, guard.stats.recomputes) == (expected, 4, 0, 0)


def test_an_error_leaves_the_trainer_as_it_was(tmp_path):
    is_failing = True
    trainer = make(tmp_path, run_out(llama(), lambda _: is_failing), Steered, max_steps=2)
    guard_trainer(trainer, memory_limit=LIMIT, offload=False)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(torch.OutOfMemoryError):
            call()
        owners = (trainer, trainer.accelerator, trainer.callback_handler, trainer.model)
        patched = {name for owner in owners for name, value in vars(owner).items() if isinstance(value, Wrapped)}
        assert (patched, trainer.args.ignore_data_skip) == ({"train", "evaluation_loop"}, False)
        assert_nothing_is_left(*owners[1:], trainer.optimizer.optimizer, *trainer.model.modules())
    assert len(dumps(tmp_path)) == 2
    is_failing = False
    assert trainer.train().global_step == 2


# Evaluation.


def test_logits_and_the_loss_of_an_evaluation(tmp_path):
    def call(trainer):
        output = trainer.predict(rows(8))
        return output.predictions, output.label_ids, output.metrics["test_loss"], trainer.evaluate()["eval_loss"]

    assert compare(tmp_path, lambda: run_out(llama(), over(2)), call=call).offloads == 2
    assert sorted(places(tmp_path)) == [("predict", "forward"), ("validate", "forward")]


@pytest.mark.parametrize("how", [{"num_beams": 2}, {"do_sample": True}], ids=["beams", "sampled"])
def test_generate(tmp_path, how):
    def call(trainer):
        trainer.model.generation_config.update(eos_token_id=list(range(2, 40)), forced_eos_token_id=None)
        output = trainer.predict(rows(8), max_length=9, **how)
        assert len({tuple(row) for row in output.predictions}) > 1
        return output.predictions, output.metrics["test_loss"]

    def build():
        return run_out(bart(), over(4), size_bytes=PAST_THE_RESERVE)

    assert compare(tmp_path, build, call=call, cls=Seq2SeqTrainer, predict_with_generate=True).offloads == 1


def test_predictions_that_together_outgrow_the_gpu(tmp_path):
    def call(trainer):
        return trainer.predict(rows(48, (20, 20))).predictions

    assert compare(tmp_path, lambda: llama(vocab_size=1000), "2MiB", call).offloads > 0


def test_an_example_that_not_even_the_host_can_hold_stops_an_evaluation(tmp_path, capsys):
    trainer = make(tmp_path, run_out(llama(), over(0), size_bytes=PAST_THE_RESERVE), per_device_eval_batch_size=1)
    guard = guard_trainer(trainer, memory_limit=LIMIT, max_offload_bytes=LIMIT)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.evaluate()
    assert (guard.stats.skipped_examples, places(tmp_path)) == (0, [("validate", "forward")])
    assert "Raise max_offload_bytes" in capsys.readouterr().out


# A steered sampler.


class Steered(Trainer):
    sampler_options = (("max_batch_size", 3), ("max_frames", 1000), ("num_buckets", 2))

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def get_train_dataloader(self):
        frames = [len(row["input_ids"]) for row in self.train_dataset]
        sampler = MemoryBatchSampler(frames, shuffle=True, **dict(self.sampler_options))
        return DataLoader(self.train_dataset, batch_sampler=sampler, collate_fn=self.data_collator)

    def floating_point_ops(self, inputs):
        """The Trainer calls it once for each batch."""
        self.seen.append((inputs["input_ids"][:, 0] - 3).tolist())
        return 0


class FromCuts(Steered):
    """Lhotse's way: the sampler gives cuts, inside a DataLoader worker."""

    def get_train_dataloader(self):
        cuts = make_cuts([(len(row["input_ids"]), 1) for row in self.train_dataset])
        sampler = MemoryBucketingSampler(cuts, shuffle=True, max_cuts=3, max_duration=10, num_buckets=2)
        dataset = IterableDatasetWrapper(Rows(self.train_dataset), sampler)
        return DataLoader(dataset, batch_size=None, num_workers=1)


class Rows(list):
    def __getitem__(self, cuts):
        return as_text([list.__getitem__(self, row_of(cut)) for cut in cuts])


class Prepared(Steered):
    def get_train_dataloader(self):
        return self.accelerator.prepare(super().get_train_dataloader())


@pytest.mark.parametrize(
    ("cls", "accumulation", "strategy"),
    [(Steered, 1, "steps"), (Prepared, 3, "steps"), (Steered, 3, "epoch"), (FromCuts, 2, "steps")],
)
def test_a_steered_run_resumes_exactly_from_every_checkpoint(cls, accumulation, strategy, tmp_path):
    # An older Trainer saves at an epoch's end with a gradient pending. Its batches come again, and draw other masks.
    dropout = 0.0 if strategy == "epoch" and Version(transformers.__version__) < Version("5.27.1") else 0.2

    def train(checkpoint=None):
        options = {"save_strategy": "no" if checkpoint else strategy, "save_steps": 1, "data": rows(10)}
        options |= {"max_steps": 6 if accumulation == 1 else 4, "gradient_accumulation_steps": accumulation}
        trainer = make(tmp_path, llama(attention_dropout=dropout), cls, **options)
        guard_trainer(trainer, memory_limit=LIMIT)
        trainer.train(checkpoint and str(checkpoint))
        return trainer

    whole = train()
    order = [index for batch in whole.seen for index in batch]
    assert sorted(order[:10]) == list(range(10))
    assert order[10:] != order[: len(order) - 10]
    assert max(Counter(order[10:20]).values()) == 1
    *checkpoints, _ = sorted(tmp_path.glob("checkpoint-*"))
    assert checkpoints
    for checkpoint in checkpoints:
        resumed = train(checkpoint)
        assert resumed.seen == whole.seen[-len(resumed.seen) :], checkpoint.name
        assert torch.equal(weights(resumed), weights(whole)), checkpoint.name


def assert_examples_per_second(metrics, examples):
    assert metrics["train_samples_per_second"] == round(examples / metrics["train_runtime"], 3)


def epochs_by_step(trainer):
    return {entry["step"]: entry["epoch"] for entry in trainer.state.log_history if "loss" in entry}


class Counting(transformers.TrainerCallback):
    """How many batches a ``Steered`` had trained at each update."""

    def __init__(self, trainer):
        self.trainer, self.batches = trainer, {}
        trainer.add_callback(self)

    def on_step_end(self, args, state, control, **_):
        self.batches[state.global_step] = len(self.trainer.seen)


@pytest.mark.parametrize(("cls", "accumulation"), [(Steered, 1), (Steered, 3), (FromCuts, 2)])
def test_the_logged_epoch_and_speed_count_examples_from_every_checkpoint(cls, accumulation, tmp_path):
    def train(checkpoint=None):
        options = {"save_strategy": "no" if checkpoint else "steps", "save_steps": 1, "data": rows(10)}
        options |= {"max_steps": 6 if accumulation == 1 else 4, "gradient_accumulation_steps": accumulation}
        trainer = make(tmp_path, llama(), cls, eval_on_start=True, **options)
        counts = Counting(trainer).batches
        guard_trainer(trainer, memory_limit=LIMIT)
        metrics = trainer.train(checkpoint and str(checkpoint)).metrics
        assert_examples_per_second(metrics, sum(map(len, trainer.seen)))
        assert logged(trainer, "train_samples_per_second") == [metrics["train_samples_per_second"]]
        return trainer, metrics, {step: sum(map(len, trainer.seen[:count])) / 10 for step, count in counts.items()}

    whole, metrics, expected = train()
    *earlier, last = expected
    assert expected[last] > 1
    assert epochs_by_step(whole) == pytest.approx(expected)
    assert [metrics["epoch"], whole.evaluate()["epoch"]] == pytest.approx([expected[last]] * 2)
    for step in earlier:
        resumed, *_ = train(tmp_path / f"checkpoint-{step}")
        assert epochs_by_step(resumed) == pytest.approx(expected), step
        at_start = [entry["epoch"] for entry in resumed.state.log_history if "eval_loss" in entry][-1]
        assert at_start == pytest.approx(expected[step])


class OneBucket(Steered):
    """A pass over eight rows of one length has three batches."""

    sampler_options = (("max_batch_size", 3), ("max_frames", 1000), ("num_buckets", 1))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_evaluation_after_each_pass_logs_whole_epochs(accumulation, tmp_path):
    options = {"data": rows(8, (6, 6)), "max_steps": 7, "gradient_accumulation_steps": accumulation}
    trainer = make(tmp_path, llama(), OneBucket, eval_strategy="epoch", **options)
    guard_trainer(trainer, memory_limit=LIMIT)
    for _ in range(2):
        trainer.seen.clear()
        assert_examples_per_second(trainer.train().metrics, examples := sum(map(len, trainer.seen)))
        *epochs, last = [entry["epoch"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert (epochs, last) == (list(range(1, -(-examples // 8))), examples / 8)


def test_the_examples_of_a_batch_without_padding_are_counted(tmp_path):
    options = {"collate": transformers.DataCollatorWithFlattening(), "max_steps": 3}
    data = [{"input_ids": row["input_ids"]} for row in rows(8, (6, 6))]
    trainer = make(tmp_path, llama(), OneBucket, data=data, **options)
    guard_trainer(trainer, memory_limit=LIMIT)
    assert_examples_per_second(trainer.train().metrics, 8)


def test_callbacks_and_eval_delay_go_by_the_passes_also_after_resuming(tmp_path):
    class Watching(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            decisions.append((state.global_step, state.epoch, control.should_evaluate, control.should_save))

    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_delay": 2, "max_steps": 9}
    decisions = []
    for checkpoint in None, str(tmp_path / "checkpoint-6"):
        trainer = make(tmp_path, llama(), OneBucket, data=rows(8, (6, 6)), **options)
        trainer.add_callback(Watching())
        guard_trainer(trainer, memory_limit=LIMIT)
        trainer.train(checkpoint)
    assert decisions == [(3, 1, False, True), (6, 2, True, True), *[(9, 3, True, True)] * 2]


def test_examples_that_the_collator_repeats_are_counted_once(tmp_path):
    def collate(examples):
        ids = torch.stack([torch.as_tensor(each["input_ids"]) for each in 2 * examples])
        return {"input_ids": ids, "labels": ids}

    trainer = make(tmp_path, llama(), OneBucket, data=rows(8, (6, 6)), collate=collate, max_steps=3)
    guard_trainer(trainer, memory_limit=LIMIT)
    assert_examples_per_second(trainer.train().metrics, 8)


def test_without_a_sampler_the_epoch_and_speed_are_the_trainers_own(tmp_path):
    def call(trainer):
        metrics = trainer.train().metrics
        # It takes the short batch for a full one. Its runtime is rounded only after the division.
        assert round(metrics["train_samples_per_second"] * metrics["train_runtime"]) == 16
        return logged(trainer, "epoch"), sorted(metrics), trainer.state.epoch

    compare(tmp_path, llama, call=call, data=rows(10), max_steps=4)


def test_checkpoints_work_with_and_without_the_guard(tmp_path):
    def train(folder, is_guarded, checkpoint=None):
        trainer = make(tmp_path / folder, llama(), save_strategy="steps", save_steps=2)
        if is_guarded:
            guard_trainer(trainer, memory_limit=LIMIT)
        trainer.train(checkpoint and str(tmp_path / checkpoint / "checkpoint-2"))
        return weights(trainer)

    expected = train("guarded", True)
    assert (
        "memguard"
        in json.loads((tmp_path / "guarded/checkpoint-2/trainer_state.json").read_text())["stateful_callbacks"]
    )
    assert torch.equal(train("plain", False), expected)
    assert torch.equal(train("a", False, "guarded"), expected)
    assert torch.equal(train("b", True, "plain"), expected)


def test_a_place_in_the_data_that_an_unguarded_run_carried_along_is_not_used(tmp_path, capfd):
    def train(is_guarded, steps):
        trainer = make(tmp_path, llama(), Steered, save_strategy="steps", max_steps=steps)
        if is_guarded:
            guard_trainer(trainer, memory_limit=LIMIT)
        trainer.train(steps > 1)
        return trainer.seen

    first, _, last = train(True, 1), train(False, 2), train(True, 3)
    assert last == first
    assert "holds no place in the data" in "".join(capfd.readouterr())


# Two ranks.


def _two_ranks(rank, folder):
    options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "ddp_timeout": 60, "data": rows(24)}
    reference, _ = trained_without_guard(folder, llama(), **options)
    expected = reference.predict(rows(9))
    trainer = make(folder, run_out(llama(), lambda size: rank == 1 and size > 2, "backward"), **options)
    guard = guard_trainer(trainer, memory_limit=LIMIT)
    trainer.train()
    assert (guard.stats.ooms > 0) == (rank == 1)
    assert torch.equal(weights(trainer), weights(reference))
    run_out(trainer.model, lambda size: rank == 1 and size > 2)
    output = trainer.predict(rows(9))
    assert np.array_equal(output.predictions, expected.predictions)
    assert output.metrics["test_loss"] == expected.metrics["test_loss"]

    options |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    runs = [make(folder / name, llama(), Steered, **options) for name in ("whole", "resumed")]
    for steered, checkpoint in zip(runs, (None, str(folder / "whole/checkpoint-1")), strict=True):
        guard_trainer(steered, memory_limit=LIMIT)
        steered.train(checkpoint)
        torch.distributed.barrier()
    assert runs[1].seen == runs[0].seen[2:]

    prepared = make(folder, llama(), Prepared, **options)
    guard_trainer(prepared, memory_limit=LIMIT)
    with pytest.raises(MemGuardError, match="Leave the DataLoader out of prepare"):
        prepared.train()
    return weights(trainer).tolist(), runs[0].seen


@pytest.mark.slow
def test_two_ranks(tmp_path):
    (first, batches), (second, others) = (outcome.value for outcome in run_ranks(_two_ranks, tmp_path))
    assert first == second
    order = [index for pair in zip(batches, others, strict=True) for batch in pair for index in batch]
    assert sorted(order[:24]) == list(range(24))


def _logs_of_two_ranks(rank, folder):
    class Chatty(Steered):
        def training_step(self, *args):
            if rank == 0:
                self.log({"train_samples_per_second": 1.0, "train_runtime": 1.0})
            return super().training_step(*args)

    options = {"ddp_backend": "gloo", "ddp_timeout": 60, "data": rows(21), "gradient_accumulation_steps": 2}
    options |= {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    results = []
    for name, checkpoint in (("whole", None), ("resumed", str(folder / "whole/checkpoint-1"))):
        trainer = make(folder / name, llama(), Chatty, **options)
        counts = Counting(trainer).batches
        guard_trainer(trainer, memory_limit=LIMIT)
        metrics = trainer.train(checkpoint).metrics
        examples = {step: sum(map(len, trainer.seen[:count])) for step, count in counts.items()}
        results.append((metrics, examples, epochs_by_step(trainer)))
        torch.distributed.barrier()
    return results


@pytest.mark.slow
def test_the_logs_count_the_examples_of_all_ranks_and_one_rank_may_log_alone(tmp_path):
    first, second = (outcome.value for outcome in run_ranks(_logs_of_two_ranks, tmp_path))
    assert first[0][1] != second[0][1]
    expected = {step: (first[0][1][step] + second[0][1][step]) / 21 for step in (1, 2, 3)}
    for both in zip(first, second, strict=True):
        for metrics, _, epochs in both:
            assert_examples_per_second(metrics, sum(examples[3] for _, examples, _ in both))
            assert epochs == pytest.approx(expected)


# What cannot work.


class AsSampler(Trainer):
    def _get_train_sampler(self, *_):
        return MemoryBatchSampler([5] * 16)


@pytest.mark.parametrize(
    ("options", "guard", "fix"),
    [
        ({"auto_find_batch_size": True}, {}, "Set auto_find_batch_size=False"),
        ({}, {"loss_reduction": "token_mean"}, 'Leave loss_reduction="auto"'),
        ({"cls": AsSampler}, {}, "Override get_train_dataloader"),
    ],
)
def test_what_cannot_work_fails_before_any_update(options, guard, fix, tmp_path):
    trainer = make(tmp_path, llama(), **options)
    with pytest.raises(MemGuardError, match=fix):
        guard_trainer(trainer, memory_limit=LIMIT, **guard) and trainer.train()
    assert trainer.state.global_step == 0


def test_epochs_that_take_no_optimizer_step_do_not_go_on_for_ever(tmp_path):
    class EndsShort(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    options = {"max_steps": 1, "gradient_accumulation_steps": 2, "extra": {"callbacks": [EndsShort()]}}
    trainer = make(tmp_path, llama(), Steered, **options)
    guard_trainer(trainer, memory_limit=LIMIT)
    with pytest.raises(MemGuardError, match="Lower gradient_accumulation_steps"):
        trainer.train()


def test_data_parallel_and_other_trainers_are_refused(tmp_path):
    trainer = make(tmp_path, llama())
    trainer.args._n_gpu = 2
    with pytest.raises(MemGuardError, match="torchrun --nproc-per-node 2"):
        guard_trainer(trainer)
    with pytest.raises(TypeError, match="Give a Trainer of transformers"):
        guard_trainer(trainer.model)


# At full size.


@pytest.mark.slow
def test_whisper_is_fine_tuned_through_an_oom(tmp_path):
    from examples.huggingface.whisper import make_trainer

    texts = ["Yes.", "The second one is a good deal longer.", "And a third."]
    cuts = [
        dummy_cut(index, with_data=True, supervisions=[dummy_supervision(index, text=text)])
        for index, text in enumerate(texts)
    ]

    def make_whisper():
        options = {"use_cpu": True, "optim": "sgd", "max_steps": 2, "logging_steps": 1, "report_to": []}
        trainer = make_trainer(cuts, cuts, output_dir=str(tmp_path), save_strategy="no", **options)
        trainer.args.learning_rate = 0.01
        trainer.model.freeze_encoder()
        trainer.model.proj_out.requires_grad_(False)
        return trainer

    reference, trainer = make_whisper(), make_whisper()
    reference.train()
    guard = guard_trainer(trainer, memory_limit="220MiB")
    trainer.train()
    assert guard.stats.ooms > 0
    assert (guard.stats.examples, guard.stats.skipped_examples) == (6, 0)
    assert torch.equal(weights(trainer), weights(reference))
    assert logged(trainer)[1] < logged(trainer)[0]

    reference.args.predict_with_generate = trainer.args.predict_with_generate = True
    expected, ooms = reference.predict(cuts, max_length=8, language="en"), guard.stats.ooms
    run_out(trainer.model, over(2), size_bytes=PAST_THE_RESERVE)
    output = trainer.predict(cuts, max_length=8, language="en")
    assert guard.stats.ooms > ooms
    assert np.array_equal(output.predictions, expected.predictions)
    assert np.array_equal(output.label_ids, expected.label_ids)
    assert output.metrics["test_loss"] == expected.metrics["test_loss"]


def recover_and_settle(folder, limit, sizes, lengths, batch_size, steps, **arguments):
    """``batch_size`` examples do not fit in ``limit``."""
    data = rows(batch_size, lengths)
    options = {"data": data, "per_device_train_batch_size": batch_size, "max_steps": 2, **arguments}
    reference, start = trained_without_guard(folder, llama(**sizes), **options)
    expected, start = weights(reference).cpu(), start.cpu()
    del reference
    gc.collect()
    torch.cuda.empty_cache()
    trainer = make(folder, llama(**sizes), **options)
    guard = guard_trainer(trainer, memory_limit=limit)
    trainer.train()
    assert guard.stats.ooms > 0
    assert (weights(trainer).cpu() - expected).norm() < 1e-3 * (expected - start).norm()

    options |= {"data": data * 40, "max_steps": steps, "learning_rate": 0.01}
    trainer = make(folder, llama(**sizes), Steered, **options)
    trainer.sampler_options = {"num_buckets": 4}
    guard = guard_trainer(trainer, memory_limit=limit, memory_fraction=0.8)
    trainer.train()
    shares = logged(trainer, "memguard/share_of_capacity")
    assert guard.stats.ooms == 0
    assert 0.65 < np.median(shares[-steps // 4 :]) < 0.85, shares


@pytest.mark.cuda
def test_on_a_gpu_it_recovers_and_a_sampler_settles_near_the_budget(tmp_path):
    sizes = {"vocab_size": 16_000, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    recover_and_settle(tmp_path, "4GiB", sizes, (64, 256), batch_size=128, steps=100, use_cpu=False)


@pytest.mark.slow
def test_on_the_cpu_meter_it_recovers_and_a_sampler_settles_near_the_budget(tmp_path):
    recover_and_settle(tmp_path, "16MiB", {"vocab_size": 500}, (8, 32), batch_size=128, steps=100)
