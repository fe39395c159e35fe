"""Loops that know nothing of memguard, under ``protect``, against the same loops unguarded."""

import copy
import gc
import os
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import pytest
import torch
from lhotse.dataset import DynamicBucketingSampler
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import memguard
from memguard import Guard, MemoryBatchSampler, load_dump, protect
from memguard.private.torch import MODES_SUIT_COMPILED
from tests.deep import BATCH_SIZE, LONG_AT, Block, Deep, Network, sizes_with_a_long_batch
from tests.sampling.data import FromCuts, make_cuts
from tests.toy import FEATURES, ROOMY, dumps, events, lengths, loader, trainer

SIZES = sizes_with_a_long_batch()
LONG_IDS = [str(row) for row in range(LONG_AT * BATCH_SIZE, (LONG_AT + 1) * BATCH_SIZE)]


def data(**options):
    return loader(SIZES, BATCH_SIZE, **options)


def network():
    model = Network(layers=6, dropout=0.1, batch_norm=True)
    return model, torch.optim.AdamW(model.parameters())


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain(batches=None):
    model, optimizer = network()
    for batch in data() if batches is None else batches:
        update(optimizer, model(batch))
    return model.state_dict()


def with_workers():
    return plain(data(num_workers=1, multiprocessing_context="fork"))


def prefetching():
    def ahead(batches):
        last = next(batches)
        for batch in batches:
            yield last
            last = batch
        yield last

    return plain(ahead(iter(data())))


def prefetching_in_a_thread():
    batches, iterator = queue.Queue(2), iter(data())
    threading.Thread(target=lambda: [*map(batches.put, iterator), batches.put(None)]).start()
    return plain(iter(batches.get, None))


def after_a_look_at_the_data():
    next(iter(data()))
    return plain()


def leaving_batches_out():
    return plain(batch for index, batch in enumerate(data()) if index not in (1, 4))


def leaving_losses_out():
    model, optimizer = network()
    for index, batch in enumerate(data()):
        loss = model(batch)
        if index not in (1, 4):
            update(optimizer, loss)
        del loss
    return model.state_dict()


def accumulating():
    (model, optimizer), batches = network(), iter(data())
    while group := list(islice(batches, 3)):
        for batch in group:
            model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_a_late_optimizer():
    model, optimizer = Network(layers=6), None
    for batch in data():
        model(batch).backward()
        optimizer = optimizer or torch.optim.AdamW(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_a_closure():
    model, optimizer = network()
    for batch in data():
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: model(batch).backward())
    return model.state_dict()


def in_parts():
    """As in SpeechBrain, nothing calls the module that holds them all."""
    parts = nn.ModuleDict({"front": nn.Linear(FEATURES, 48), "encoder": Network(layers=6, dropout=0.1).blocks})
    optimizer = torch.optim.AdamW(parts.parameters())
    for batch in data():
        update(optimizer, parts.encoder(parts.front(batch["features"])).square().mean())
    return parts.state_dict()


def with_a_teacher():
    student, optimizer = network()
    teacher = copy.deepcopy(student).eval()
    for batch in data():
        with torch.no_grad():
            target = teacher(batch)
        update(optimizer, (student(batch) - target / 2).square())
    return student.state_dict()


def adversarial():
    generator, critic = (
        nn.Sequential(nn.Linear(FEATURES, 48), *(Block(48, 0.1, False) for _ in range(n)), nn.Linear(48, FEATURES))
        for n in (5, 6)
    )
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (generator, critic)]
    for batch in data():
        fake = generator(batch["features"])
        update(optimizers[1], critic(fake.detach()).mean() - critic(batch["features"]).mean())
        update(optimizers[0], -critic(fake).mean())
    return [generator.state_dict(), critic.state_dict()]


def with_two_backwards():
    model, optimizer = network()
    for batch in data():
        (loss := model(batch)).backward(retain_graph=True)
        loss.square().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_a_mode_of_its_own():
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    model, optimizer = network()
    for batch in data():
        with Counting() as mode:
            loss = model(batch)
        assert mode not in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        update(optimizer, loss)
    return model.state_dict()


def with_its_own_checkpointing():
    """Its backward calls the model's parts, and ``backward`` again."""
    model, optimizer = network()
    model.blocks[0].forward = partial(checkpoint, model.blocks[0].forward, use_reentrant=True)
    for batch in data():
        update(optimizer, model(batch))
    return model.state_dict()


def with_a_scaler_that_skips_an_update():
    (model, optimizer), scaler = network(), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(data()):
        scaler.scale(model(batch) * (float("inf") if index == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict()


def calling_forward_itself():
    model, optimizer = network()
    for batch in data():
        update(optimizer, model.forward(batch))
    return model.state_dict()


def under_lightning():
    model = Deep(layers=6)
    trainer(".").fit(model, data())
    return model.state_dict()


def under_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(*network(), data())
    for batch in batches:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def compare(folder, script, share=0.6, **options):
    """Returns the guard of a run under ``share`` of the peak, which gave what an unguarded run gives."""
    torch.manual_seed(0)
    expected = script()
    limit = ROOMY
    for name in ("roomy", ""):
        gc.collect()
        torch.manual_seed(0)
        with protect(memory_limit=limit, dump_dir=folder / name / "memguard", **options) as guard:
            torch.testing.assert_close(script(), expected, rtol=0, atol=0)
        assert (guard.stats.recomputes + guard.stats.offloads > 0) == (limit != ROOMY)
        limit = int(share * guard.stats.peak_allocated_bytes)
    return guard


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        (plain, 7),
        (with_workers, 7),
        (prefetching, 7),
        (prefetching_in_a_thread, 7),
        (after_a_look_at_the_data, 7),
        (leaving_batches_out, 5),
        (leaving_losses_out, 5),
        (accumulating, 7),
        (with_a_late_optimizer, 7),
        (with_a_closure, 7),
        (in_parts, 7),
        (with_a_teacher, 7),
        (adversarial, 7),
        (with_two_backwards, 7),
        (with_a_mode_of_its_own, 7),
        (with_its_own_checkpointing, 7),
        (with_a_scaler_that_skips_an_update, 7),
        (calling_forward_itself, 7),
        (under_lightning, 7),
        (under_accelerate, 7),
    ],
)
def test_a_long_batch_is_rescued_and_saved(tmp_path, script, steps):
    stats = compare(tmp_path, script).stats
    assert (stats.steps, stats.examples) == (steps, steps * BATCH_SIZE)
    assert stats.recomputes >= 1
    assert [load_dump(path).batch["ids"] for path in dumps(tmp_path)] == [LONG_IDS]
    assert [event for event in events(tmp_path, "notice") if event["kind"] == "no_batch"] == []


def test_the_very_first_batch_is_recomputed(tmp_path):
    guard = compare(tmp_path, lambda: plain(loader(SIZES[LONG_AT * BATCH_SIZE :], BATCH_SIZE)))
    assert load_dump(dumps(tmp_path)[0]).batch["ids"] == [str(row) for row in range(BATCH_SIZE)]
    assert guard.stats.recomputes >= 1


def test_with_no_loader_it_says_that_there_is_no_batch(tmp_path):
    torch.manual_seed(0)
    batches = list(loader(SIZES[:30] + [(600, 3)] * BATCH_SIZE, BATCH_SIZE))
    guard = compare(tmp_path, lambda: plain(batches), share=0.15)
    assert guard.stats.steps == 6
    assert [load_dump(path).batch for path in dumps(tmp_path)] == [None]
    assert sum("no batch to save" in event["text"] for event in events(tmp_path, "notice")) == 1
    remedy = load_dump(dumps(tmp_path)[0]).diagnosis.remedy
    assert "DataLoader" in remedy
    assert "signature_fn" not in remedy


def test_a_trial_call_of_the_model_is_not_taken_for_a_missing_loader(tmp_path):
    def script():
        model, optimizer = network()
        model(example)
        for batch in data():
            update(optimizer, model(batch))
        return model.state_dict()

    example = next(iter(data()))
    assert compare(tmp_path, script).stats.steps == 7
    assert not any("no batch to save" in event["text"] for event in events(tmp_path, "notice"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_an_rnn_that_the_script_calls_has_its_own_weights(tmp_path, duplicate):
    rnn, given = nn.GRU(3, 3), torch.ones(2, 3)
    with protect(memory_limit=ROOMY, dump_dir=tmp_path) as guard:
        before = rnn(given)[0]
        before.sum().backward()
        best = duplicate(rnn)
        torch.optim.SGD(rnn.parameters(), 1).step()
        assert torch.equal(best(given)[0], before)
        assert not torch.equal(rnn(given)[0], before)
    assert guard.stats.steps == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_with_a_torchscript_part(tmp_path):
    def script():
        front = [torch.jit.script(nn.Sequential(nn.Linear(FEATURES, FEATURES))) for _ in range(2)]
        model = nn.Sequential(*front, nn.Linear(FEATURES, 48), *(Block(48, 0.1, False) for _ in range(6)))
        model[-1].part = torch.jit.script(nn.Tanh())
        model[-2].helpers = [torch.jit.script(nn.Tanh())]
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in data():
            update(optimizer, model(batch["features"]).square().mean())
        return model.state_dict()

    assert compare(tmp_path, script).stats.recomputes >= 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_first", [True, False])
def test_a_model_that_the_script_traces(tmp_path, is_first):
    def script():
        model = nn.Sequential(nn.Linear(FEATURES, 48), *(Block(48, 0, False) for _ in range(6)))
        optimizer, example = torch.optim.AdamW(model.parameters()), torch.ones(1, 2, FEATURES)
        traced = torch.jit.trace(model, example) if is_first else None
        for batch in data():
            update(optimizer, model(batch["features"]).square().mean())
        with torch.no_grad():
            doubled = torch.jit.trace(lambda x: x * 2 + x.size(1) * 2, example)(example)
            return (traced if is_first else torch.jit.trace(model, example))(doubled)

    assert compare(tmp_path, script).stats.recomputes >= 1


def test_a_backward_from_a_gradient_edge(tmp_path):
    weight = torch.zeros(3, requires_grad=True)
    with protect(memory_limit=ROOMY, dump_dir=tmp_path):
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(weight.sum())], [torch.ones(())])
    assert weight.grad.tolist() == [1, 1, 1]


def test_gradients_from_torch_func(tmp_path):
    model = nn.Linear(3, 1, bias=False)
    gradient = torch.func.grad(lambda weights, row: torch.func.functional_call(model, weights, row).sum())
    with protect(memory_limit=ROOMY, dump_dir=tmp_path):
        gradients = torch.func.vmap(gradient, (None, 0))(dict(model.named_parameters()), torch.eye(3))
    assert torch.equal(gradients["weight"][:, 0], torch.eye(3))


def test_batches_that_come_round_again_are_steps(tmp_path):
    assert compare(tmp_path, lambda: plain(islice(cycle(data()), 14))).stats.steps == 14


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_model_that_is_first_called_in_one_thread_and_trained_in_another(tmp_path, has_gradients):
    def script():
        model, optimizer = network()
        with torch.set_grad_enabled(has_gradients):
            model(next(iter(data())))
        in_a_thread(lambda: [update(optimizer, model(batch)) for batch in data()])
        return model.state_dict()

    stats = compare(tmp_path, script).stats
    assert (stats.steps, stats.recomputes) == (7, 1)
    assert [load_dump(path).batch["ids"] for path in dumps(tmp_path)] == [LONG_IDS]


def test_a_second_thread_that_trains_is_pointed_out(tmp_path):
    with protect(memory_limit=ROOMY, dump_dir=tmp_path / "memguard") as guard:
        plain()
        in_a_thread(plain)
    assert guard.stats.steps == 7
    assert sum("a second thread trains" in event["text"] for event in events(tmp_path, "notice")) == 1


def test_two_loaders_make_one_batch(tmp_path):
    def script():
        model, optimizer = network()
        for first, second in zip(data(), loader(lengths(14, frames=(10, 20)), 2), strict=True):
            update(optimizer, model(first) + model(second))
        return model.state_dict()

    assert compare(tmp_path, script).stats.steps == 7
    assert [part["ids"] for part in load_dump(dumps(tmp_path)[0]).batch] == [LONG_IDS, ["10", "11"]]


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_between_epochs_is_a_stage_of_its_own(tmp_path, without_gradients):
    def script():
        (model, optimizer), losses = network(), []
        for _ in range(2):
            for batch in loader(SIZES[:24], BATCH_SIZE):
                update(optimizer, model.train()(batch))
            for batch in loader([(30, 3)] * 12 + [(2000, 3)] * 6, BATCH_SIZE):
                with without_gradients():
                    losses.append(model.eval()(batch).item())
        return model.state_dict(), losses

    assert compare(tmp_path, script, share=0.3).stats.steps == 8
    incidents = [load_dump(path).incident for path in dumps(tmp_path)]
    assert {(each.stage, each.signature.frames) for each in incidents} == {("validate", 2000)}


def test_a_usual_step_has_no_global_hook_and_copies_carry_nothing(tmp_path):
    hooks = nn.modules.module._global_forward_pre_hooks
    with protect(memory_limit=ROOMY, dump_dir=tmp_path):
        model, optimizer = network()
        for index, batch in enumerate(data()):
            assert bool(hooks) == (index == 0)
            update(optimizer, model(batch))
        assert b"memguard" not in pickle.dumps(model)


def test_closing_leaves_nothing_behind(tmp_path):
    def state():
        return torch.autograd.backward, DataLoader.__iter__, type(iter(data())).__next__, set(vars(model))

    model, optimizer = network()
    before = state()
    with protect(memory_limit="2MiB", dump_dir=tmp_path) as guard:
        for batch in data():
            update(optimizer, model(batch))
        assert state() != before
    assert guard.stats.recomputes >= 1
    assert state() == before
    assert not (nn.modules.module._global_forward_pre_hooks)
    assert not (torch._C._len_torch_dispatch_stack())
    assert "MEMGUARD_RUN" not in os.environ


def test_a_model_that_the_script_drops_is_freed_and_the_next_is_guarded(tmp_path):
    with protect(memory_limit="2MiB", dump_dir=tmp_path) as guard:
        for fold in (1, 2):
            model, optimizer = network()
            for batch in data():
                update(optimizer, model(batch))
            held = [weakref.ref(each) for each in (model, optimizer, *model.parameters())]
            del model, optimizer
            assert not any(reference() is not None for reference in held)
            assert guard.stats.steps == 7 * fold
    assert guard.stats.recomputes >= 2


@pytest.mark.parametrize("place", ["model", "loss"])
def test_a_script_that_looks_for_its_batch_size_ends_with_a_run_that_works(tmp_path, place):
    with protect(memory_limit="2MiB", max_offload_bytes="1MiB", dump_dir=tmp_path) as guard:
        (model, optimizer), sizes = network(), []
        for size in (512, 128, 2):
            with suppress(torch.OutOfMemoryError):
                loss = model(next(iter(loader([(60, 3)] * 512, size if place == "model" else 2))))
                update(optimizer, loss + torch.zeros(size, 10_000).sum())
                sizes.append(size)
        for batch in data():
            update(optimizer, model(batch))
    assert (sizes, guard.stats.steps) == ([2], 8)
    assert guard.stats.recomputes >= 1


@pytest.mark.skipif(not MODES_SUIT_COMPILED, reason="this torch compiles again under the CPU meter")
@pytest.mark.parametrize("is_function", [False, True])
def test_a_compiled_model_is_not_compiled_again_and_again(tmp_path, is_function):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def script():
        torch._dynamo.reset()
        model = nn.Sequential(nn.Linear(FEATURES, 48), *(Block(48, 0, False) for _ in range(3)))
        run = torch.compile(
            (lambda x: model(x)) if is_function else model, backend=backend, dynamic=True, fullgraph=True
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in data():
            update(optimizer, run(batch["features"]).square().mean())
        return model.state_dict()

    assert compare(tmp_path, script).stats.steps == 7
    # In each of three runs. A compiled function also meets the hook that looks for the model.
    assert len(graphs) == 3 + 2 * is_function
    assert load_dump(dumps(tmp_path)[-1]).batch["ids"] == LONG_IDS


def test_a_memguard_sampler_is_steered_and_one_for_validation_is_not(tmp_path):
    sizes, trained = lengths(400), []
    frames, tokens = zip(*sizes, strict=True)
    with protect(memory_limit="3MiB", dump_dir=tmp_path) as guard:
        model, optimizer = network()
        batches = loader(sizes, batch_sampler=MemoryBatchSampler(frames, tokens, num_buckets=2))
        validation = loader(sizes[:8], batch_sampler=MemoryBatchSampler(frames[:8], max_batch_size=2))
        for _ in range(2):
            for batch in batches:
                update(optimizer, model.train()(batch))
                trained.append(batch["ids"])
            for batch in validation:
                with torch.no_grad():
                    model(batch)
                assert len(batch["ids"]) <= 2
    assert sorted(int(index) for ids in trained for index in ids) == sorted(2 * list(range(400)))
    assert guard.stats.plan_changes > 0
    assert 0.6 < guard.stats.peak_allocated_bytes / (3 * 2**20) < 0.85
    assert guard.stats.ooms == 0


def test_a_loop_like_icefalls_has_its_sampler_adopted(tmp_path):
    """It scans for an OOM with no DataLoader, sets the epoch, and validates after its first batch."""
    sizes, epochs = lengths(200), []

    def cuts_loader(count):
        sampler = DynamicBucketingSampler(make_cuts(sizes[:count]), max_duration=40, num_buckets=2, shuffle=True)
        return DataLoader(FromCuts(sizes), sampler=sampler, batch_size=None)

    with protect(memory_limit="3MiB", adopt_sampler="shrink", dump_dir=tmp_path) as guard:
        (model, optimizer), training, validation = network(), cuts_loader(200), cuts_loader(8)
        model(training.dataset[max(training.sampler, key=len)]).backward()
        optimizer.zero_grad()
        scan = guard.stats.recomputes
        for epoch in range(2):
            training.sampler.set_epoch(epoch)
            epochs.append([])
            for index, batch in enumerate(training):
                update(optimizer, model(batch))
                epochs[-1] += map(int, batch["ids"])
                for other in () if index else validation:
                    with torch.no_grad():
                        model(other)
            if not epoch:
                rescues = guard.stats.recomputes
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(200))
    assert epochs[0] != epochs[1]
    assert (scan, guard.stats.recomputes) == (1, rescues)
    assert guard.stats.plan_changes > 0


@pytest.mark.parametrize("is_first", [False, True])
def test_a_script_that_has_a_guard_keeps_it(tmp_path, is_first):
    model, optimizer = network()
    outer = None if is_first else protect(memory_limit="1MiB", dump_dir=tmp_path / "outer")
    with Guard(model, optimizer, memory_limit=ROOMY, dump_dir=tmp_path / "own") as own:
        outer = outer or protect(memory_limit="1MiB", dump_dir=tmp_path / "outer")
        for batch in own.batches(data()):
            own.backward(batch, model)
    assert (own.stats.steps, own.stats.recomputes, outer.stats.steps) == (7, 0, 0)
    assert not (tmp_path / "outer").exists()


@pytest.mark.parametrize("options", [{"keep_batches": True}, {"on_oom": "split"}, {"loss_reduction": "sum"}])
def test_an_option_that_needs_the_step_is_refused_with_the_line_to_write(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=rf"memguard.Guard\(model, optimizer, {name}={value!r}\)"):
        memguard.protect(**options)
    assert not nn.modules.module._global_forward_pre_hooks
