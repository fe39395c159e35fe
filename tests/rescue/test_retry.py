"""Operator retry, and which steps get it."""

import itertools
import math
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import memguard
from memguard import Guard
from memguard.memory.meter import GpuMemory
from memguard.rescue.replay import BlockCall
from memguard.rescue.retry import RetryOperators
from tests.rescue.rig import (
    DEVICES,
    GIB,
    MIB,
    ROOM,
    Block,
    Net,
    batch_of,
    compare,
    helps,
    is_watched,
    reserve_of,
    train,
)
from tests.rescue.test_promise import events, with_burst
from tests.toy import Toy, fit, lengths, loader

NVML_ASSERT = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1016, please report a bug'


class FailAfter(TorchDispatchMode):
    """Runs an operator whose name holds ``name``, and then fails it, as long as ``is_failing(count of calls)``."""

    def __init__(self, name, error=None, is_failing=lambda calls: calls == 1):
        super().__init__()
        self.name, self.error, self.is_failing, self.calls = name, error, is_failing, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.name in str(func):
            self.calls += 1
            if self.is_failing(self.calls):
                raise RuntimeError(self.error) if self.error else torch.OutOfMemoryError("out of memory")
        return result


def in_a_watched_step(folder, function, mode):
    torch.manual_seed(0)
    guard = Guard(nn.Linear(1, 1), memory_limit=MIB, dump_dir=folder)
    with guard, mode(guard) if isinstance(mode, partial) else mode:
        return guard.evaluate({"x": torch.linspace(-1, 1, 64).view(4, 16)}, lambda batch: function(batch["x"]))


def normalize(x):
    layer = nn.BatchNorm1d(16)
    return [layer(x), layer.running_mean, layer.running_var]


def draw_from_own_generator(x):
    generator = torch.Generator().manual_seed(3)
    return [torch.poisson(x.abs(), generator), torch.rand(3, generator=generator)]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("batch_norm", normalize),
        ("rand_like", lambda x: [torch.rand_like(x), torch.rand_like(x)]),
        ("bernoulli_", lambda x: torch.empty_like(x).bernoulli_(0.5)),
        ("poisson", draw_from_own_generator),
        ("add.out", lambda x: torch.add(x, 1, out=torch.empty_like(x))),
    ],
)
def test_an_operator_that_failed_late_leaves_no_trace(tmp_path, name, function):
    expected, mode = in_a_watched_step(tmp_path, function, nullcontext()), FailAfter(name)
    torch.testing.assert_close(in_a_watched_step(tmp_path, function, mode), expected, rtol=0, atol=0)
    assert mode.calls >= 2


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("add_", lambda x: x.add_(1)),
        ("_foreach_mul_", lambda x: torch._foreach_mul_([x], 2)),
        ("add.out", lambda x: torch.add(x, 1, out=x)),
    ],
)
def test_an_operator_that_may_have_edited_its_input_is_not_retried(tmp_path, name, function):
    with pytest.raises(torch.OutOfMemoryError):
        in_a_watched_step(tmp_path, function, mode := FailAfter(name))
    assert mode.calls == 1


@pytest.mark.parametrize(
    "error",
    ["cuFFT error: CUFFT_INVALID_SIZE", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"],
)
def test_a_library_that_fails_is_tried_again_but_not_for_ever(tmp_path, error):
    assert in_a_watched_step(tmp_path, torch.tanh, FailAfter("tanh", error)).shape == (4, 16)
    with pytest.raises(RuntimeError, match="CU"):
        in_a_watched_step(tmp_path, torch.tanh, mode := FailAfter("tanh", error, lambda _: True))
    assert mode.calls == 3


def test_on_mig_the_reserve_grows_although_the_error_gives_no_size_and_is_not_counted(tmp_path):
    def until_there_is_room(guard):
        return FailAfter("tanh", NVML_ASSERT, lambda _: reserve_of(guard).size_bytes < 20 * MIB)

    assert in_a_watched_step(tmp_path, torch.tanh, partial(until_there_is_room)).shape == (4, 16)


def test_another_error_is_not_retried(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"):
        in_a_watched_step(tmp_path, torch.tanh, mode := FailAfter("tanh", "the shapes do not match"))
    assert mode.calls == 1


def watched_steps(folder, scales, before=lambda model, index: None, **options):
    seen = []

    def step(model, batch):
        seen.append(is_watched())
        loss = model(batch)
        before(model, len(seen))
        return loss

    train(Net, scales, "cpu", folder, step=step, **options)
    return [index for index, watched in enumerate(seen) if watched]


def test_the_first_steps_are_watched_and_a_shape_far_past_those_measured(tmp_path):
    assert watched_steps(tmp_path, [0.3] * 6 + [0.32, 1.2, 1.2, 0.3]) == [0, 1, 2, 7]


def test_a_watched_step_that_fits_and_spills_near_the_top_gives_the_reserve_up(tmp_path):
    """The allocator asks the reserve before it empties its cache. The CPU meter has no cache, so it is told to."""
    peak_bytes = train(Net, [2, 2], "cpu", tmp_path / "roomy", room_bytes=8 * ROOM["cpu"]).stats.peak_allocated_bytes

    def step(model, batch):
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, RetryOperators) and mode.is_on:
                mode._helper.reserve.is_used = True
        return model(batch)

    trained = compare(tmp_path, Net, [2] * 6, "cpu", step=step, room_bytes=int(peak_bytes / 0.95))
    assert trained.stats.recomputes == 0
    assert "near_the_top" in [event["kind"] for event in events(tmp_path, "notice")]


@pytest.mark.parametrize(("retry_at", "back_at"), [(None, 139), (60, 189)])
def test_the_standing_reserve_comes_back_once_the_run_is_calm(tmp_path, retry_at, back_at):
    """Step 10 spills without need, and so does the first that has the reserve back."""
    model, stands = Net(32, layers=2), []
    with Guard(model, memory_limit=64 * MIB, dump_dir=tmp_path) as roomy:
        roomy.backward(batch_of(2, "cpu"), model)
    model.zero_grad()
    with Guard(model, memory_limit=int(roomy.stats.peak_allocated_bytes / 0.95), dump_dir=tmp_path) as guard:
        meter, retries = guard._session._meter, 0
        meter.read = lambda read=meter.read: replace(read(), retries=retries)

        def step(batch):
            nonlocal retries
            retries += len(stands) == retry_at
            reserve_of(guard).is_used |= len(stands) in (10, back_at)
            stands.append(reserve_of(guard).standing_bytes > 0)
            return model(batch)

        for _ in range(back_at + 260):
            guard.backward(batch_of(2, "cpu"), step)
            model.zero_grad()
    lacking = [index for index, has_stood in enumerate(stands) if not has_stood]
    assert lacking == [*range(11, back_at), *range(back_at + 1, back_at + 257)]


def spilling_needlessly(folder, scales, at, change=lambda meter, is_spilling: None):
    """Returns the steps that were watched, and those that had no standing reserve."""
    model, watched, lacking = Net(32), [], []
    with Guard(model, memory_limit=ROOM["cpu"], dump_dir=folder) as guard:

        def step(batch):
            watched.append(is_watched())
            lacking.append(not reserve_of(guard).standing_bytes)
            reserve_of(guard).is_used |= len(watched) - 1 in at
            change(guard._session._meter, len(watched) - 1 in at)
            return model(batch)

        for scale in scales:
            guard.backward(batch_of(scale, "cpu"), step)
            model.zero_grad()
    return [[index for index, flag in enumerate(flags) if flag] for flags in (watched, lacking)]


@pytest.mark.parametrize(("at", "lacking"), [((5,), []), ((5, 8), [9, 10]), ((5, 262), [])])
def test_a_second_needless_spill_soon_after_the_first_gives_the_reserve_up(tmp_path, at, lacking):
    assert spilling_needlessly(tmp_path, [0.1] * (at[-1] + 3), at)[1] == lacking


def with_a_segment_that_cannot_be_freed(meter, is_spilling):
    meter.read = lambda: replace(type(meter).read(meter), reserved_bytes=ROOM["cpu"])


def with_a_neighbour_that_comes_within_the_step(meter, is_spilling):
    gpus = iter([GpuMemory(ROOM["cpu"], other_process_bytes=ROOM["cpu"] // 2)] * is_spilling)
    meter.gpu = lambda _: next(gpus, GpuMemory(ROOM["cpu"]))


@pytest.mark.parametrize("change", [with_a_segment_that_cannot_be_freed, with_a_neighbour_that_comes_within_the_step])
def test_the_reserve_stays_where_an_emptied_cache_would_not_have_made_room(tmp_path, change):
    assert spilling_needlessly(tmp_path / "control", [1] * 11, (5, 8))[1] == [9, 10]
    assert spilling_needlessly(tmp_path, [1] * 11, (5, 8), change)[1] == []
    assert sum(step["offloaded_bytes"] > 0 for step in events(tmp_path, "step")) == 2


def test_after_a_recomputed_step_has_spilled_needlessly_more_blocks_are_dropped_and_after_two_it_is_watched(tmp_path):
    assert spilling_needlessly(tmp_path, [0.6, 1, 0.8, 1, 1, 2, 2, 2, 1, 2], at=(6, 7)) == [[0, 1, 2, 5, 9], []]
    blocks = [step["recomputed_blocks"] for step in events(tmp_path, "step")]
    assert 0 < blocks[6] < blocks[7]


@torch.library.custom_op("memguard_tests::add_with_scratch", mutates_args=["tensor"])
def add_with_scratch(tensor: torch.Tensor, scratch_bytes: int) -> None:
    tensor += tensor.new_zeros(scratch_bytes, dtype=torch.uint8)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_shut_reserve_is_opened_for_an_operator_that_cannot_be_tried_again(tmp_path, device):
    are_shut = []

    def step(model, batch):
        (reserve,) = (m._helper.reserve for m in _get_current_dispatch_mode_stack() if isinstance(m, RetryOperators))
        tensor = (loss := model(batch)).new_zeros(ROOM[device] // 128).add_(1)
        are_shut.append(reserve.is_shut)
        if len(are_shut) == 6:
            add_with_scratch(tensor, ROOM[device] // 3)
            assert are_shut[-1] > reserve.is_shut
        return loss

    trained = train(Net, [1.2] * 6, device, tmp_path, step=step, offload="always")
    assert trained.stats.offloads == (device == "cuda")  # The CPU meter counts no scratch space.


@torch.library.custom_op("memguard_tests::observe", mutates_args=["count"])
def observe(tensor: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count += 1
    return tensor.clone()


def test_the_reserve_is_topped_up_before_each_call_of_an_operator_that_cannot_be_tried_again(tmp_path):
    """As quantization-aware training has in each layer."""

    def step(model, batch):
        kept = [observe(torch.ones(()).expand(ROOM["cpu"] // 64), torch.zeros(())) for _ in range(64)]
        return model(batch) + len(kept)

    assert compare(tmp_path, Net, [0.5], step=step).stats.offloads == 1


def test_a_step_that_fetches_a_batch_of_its_own_stays_watched(tmp_path):
    model = Net(32, layers=1)
    model.head = nn.Linear(32, 400)
    with Guard(model, memory_limit=ROOM["cpu"], dump_dir=tmp_path) as guard:
        extra = iter(guard.batches([batch_of(0.1, "cpu")] * 9))
        for batch in guard.batches([batch_of(scale, "cpu") for scale in [1] * 6 + [8]]):
            guard.backward(batch, lambda batch: model(next(extra)) + model(batch))
            model.zero_grad()
    assert guard.stats.offloads == 1


def test_blocks_are_recorded_for_a_new_shape_if_the_host_could_not_take_them(tmp_path):
    class LateHead(Net):
        def loss(self, hidden, batch):
            for _ in range(140 * (hidden.shape[1] > 22)):
                hidden = 2 * hidden.tanh()
            return super().loss(hidden, batch)

    scales = [0.6, 0.7, 0.65, 0.75, 0.6, 0.7, 0.75, 0.65, 1.15]
    assert compare(tmp_path, LateHead, scales, max_offload_bytes=MIB).stats.recomputes == 1


class Attention(Block):
    def forward(self, hidden):
        weights = (hidden @ hidden.mT / 32).tanh().sin().cos().exp().sqrt().tanh().softmax(-1)
        return super().forward(weights @ hidden)


def test_a_new_shape_that_is_expected_to_fit_records_no_block(tmp_path, monkeypatch):
    recorded, run = [], BlockCall.run
    monkeypatch.setattr(BlockCall, "run", lambda call, *args: recorded.append(args[0][0].shape[1]) or run(call, *args))
    assert watched_steps(tmp_path, [0.4] * 5 + [1.1]) == [0, 1, 2, 5]
    assert set(recorded) == {10}


def test_blocks_are_recorded_from_where_they_outgrow_what_was_expected(tmp_path):
    """The first batches are too short to show what attention costs."""
    make = partial(Net, block=Attention)
    assert helps(compare(tmp_path, make, [0.16] * 5 + [1])) == (1, 1, 0)


def test_no_step_is_watched_where_that_would_compile_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr("memguard.rescue.rescuer.MODES_SUIT_COMPILED", False)
    monkeypatch.setattr("memguard.rescue.rescuer.is_inductor_loaded", lambda: False)
    assert watched_steps(tmp_path / "eager", [0.3] * 4) == [0, 1, 2]
    monkeypatch.setattr("memguard.rescue.rescuer.is_inductor_loaded", lambda: True)
    assert watched_steps(tmp_path / "compiled", [0.3] * 4) == []


def test_a_batch_that_is_too_large_is_watched_only_until_recomputing_has_proved_enough(tmp_path):
    assert watched_steps(tmp_path, [0.6, 1, 0.8, 1, 1, 3, 1, 3, 3]) == [0, 1, 2, 5]


def test_the_steps_after_layers_are_unfrozen_are_watched(tmp_path):
    def before(model, index):
        model.front.requires_grad_(index >= 6 or index == 0) if index != 1 else None

    assert watched_steps(tmp_path, [0.5] * 12, before) == [0, 1, 2, 6, 7, 8, 9]


@pytest.mark.parametrize("first_scale", [0.5, 3])
def test_layers_that_are_frozen_for_a_few_steps_are_rescued_when_they_thaw(tmp_path, first_scale):
    class Freezing(torch.optim.SGD):
        steps = 0

        def step(self):
            super().step()
            self.steps += 1
            for parameter in self.param_groups[0]["params"]:
                parameter.requires_grad_(len(parameter) == 5 or self.steps not in (17, 18, 19))  # All but the head.

    trained = compare(tmp_path, Net, [first_scale] * 17 + [3] * 4, optimizer=Freezing)
    assert events(tmp_path, "step")[-1]["needed_bytes"] > 1.5 * ROOM["cpu"]
    assert trained.stats.recomputes > 0


@pytest.mark.parametrize("last_scales", [[3], [0.1] * 12 + [3]])
def test_an_encoder_that_leaves_no_grad_late_is_rescued(tmp_path, last_scales):
    class Late(Net):
        steps = 0

        def forward(self, batch):
            self.steps += 1
            with torch.set_grad_enabled(self.steps > 10):
                hidden = self.encode(self.front(batch["features"]))
            return self.loss(hidden, batch)

    compare(tmp_path, Late, [3] * 10 + last_scales)
    assert events(tmp_path, "step")[-1]["needed_bytes"] > 1.5 * ROOM["cpu"]


@pytest.mark.parametrize("how", ["no_grad", "requires_grad", "not at all"])
def test_a_batch_that_fitted_until_layers_were_unfrozen_is_blamed_on_that(tmp_path, how):
    class Late(Net):
        steps = 0

        def forward(self, batch):
            self.steps += 1
            if how == "requires_grad":
                for parameter in self.parameters():
                    parameter.requires_grad_(self.steps >= 10 or len(parameter) == 5)  # All but the head.
            with torch.set_grad_enabled(self.steps > 10 or how != "no_grad"):
                hidden = self.encode(self.front(batch["features"]))
            spike = torch.zeros(ROOM["cpu"] // 4 * (how == "not at all" and self.steps == 11))
            return self.loss(hidden, batch) + spike.sum()

    compare(tmp_path, Late, [0.3 if how == "not at all" else 1.5] * 12)
    last = events(tmp_path, "oom")[-1]
    assert last["cause"] == ("unknown" if how == "not at all" else "batch_too_large")
    assert ("more layers are trained from step" in last["evidence"]) == (how != "not at all")


def test_a_layer_that_stays_under_no_grad_keeps_no_step_watched_and_no_block_from_being_recomputed(tmp_path):
    class Taught(Block):
        def __init__(self, width):
            super().__init__(width)
            self.teacher = nn.Linear(width, width)

        def forward(self, hidden):
            with torch.no_grad():
                target = self.teacher(hidden)
            return super().forward(hidden) - target / 8

    def step(model, batch):
        seen.append(is_watched())
        return model(batch)

    seen = []
    trained = compare(tmp_path, partial(Net, block=Taught), [0.6, 1, 0.8, 1, 1, 3, 1, 3], step=step)
    assert [index for index, watched in enumerate(seen) if watched] == [0, 1, 2, 5]
    assert helps(trained) == (0, 2, 0)
    assert not any("_compiled_call_impl" in vars(layer) for layer in trained.model.modules())


@pytest.mark.parametrize(("options", "count"), [({"offload": "always"}, 6), ({"on_oom": "raise"}, 0)])
def test_all_steps_or_none_are_watched_on_request(tmp_path, options, count):
    assert len(watched_steps(tmp_path, [0.5] * 6, **options)) == count


def test_a_step_is_watched_from_where_it_calls_a_layer_that_no_step_has(tmp_path):
    class Late(Net):
        def __init__(self, width):
            super().__init__(width)
            self.critic, self.steps = nn.Linear(width, 200 * width), 0

        def loss(self, hidden, batch):
            self.steps += 1
            return super().loss(hidden, batch) + (self.critic(hidden).tanh().mean() if self.steps > 6 else 0)

    trained = compare(tmp_path, Late, [1] * 7, room_bytes=3 * MIB)
    assert helps(trained) == (1, 0, 1)
    assert events(tmp_path, "step")[-1]["needed_bytes"] > 2 * 3 * MIB
    assert "_compiled_call_impl" not in vars(trained.model.critic)


class TakesTurns(Net):
    """Its critic has a turn in every ``period`` steps."""

    def __init__(self, width, period):
        super().__init__(width)
        self.critic, self.period, self.watched = nn.Linear(width, 100 * width), period, []

    def loss(self, hidden, batch):
        self.watched.append(is_watched())
        has_turn = len(self.watched) % self.period == 0
        return super().loss(hidden, batch) + (self.critic(hidden).tanh().mean() if has_turn else 0)


def test_a_layer_that_comes_back_after_many_steps_is_watched_each_time(tmp_path):
    trained = compare(tmp_path, partial(TakesTurns, period=14), [1] * 42, room_bytes=3 * MIB)
    assert (trained.stats.ooms, trained.stats.offloads) == (2, 3)  # The third turn is foreseen.
    assert events(tmp_path, "step")[-1]["needed_bytes"] > 1.5 * 3 * MIB


def test_light_and_heavy_steps_that_take_turns_and_fit_are_soon_not_watched(tmp_path):
    make = partial(TakesTurns, period=3)
    peak_bytes = train(make, [1] * 6, "cpu", tmp_path / "roomy", room_bytes=GIB).stats.peak_allocated_bytes
    trained = compare(tmp_path, make, [1] * 32, room_bytes=int(peak_bytes / 0.95))
    assert (helps(trained), any(trained.model.watched[16:])) == ((0, 0, 0), False)


def test_layers_that_are_frozen_in_every_other_step_keep_no_step_watched(tmp_path):
    watched = watched_steps(tmp_path, [0.5] * 24, lambda model, index: model.blocks.requires_grad_(index % 2 == 0))
    assert max(watched) < 16


def calls_a_critic(model, batch):
    return model(batch) + model.critic(batch["features"]).tanh().mean()


def hooks_the_blocks(model, batch):
    with ExitStack() as stack:
        for block in model.blocks[2:]:
            stack.enter_context(block.linear.register_forward_hook(lambda *_: None))
        return model(batch)


@pytest.mark.parametrize("change", [calls_a_critic, hooks_the_blocks, lambda model, batch: model(batch) + model(batch)])
def test_a_recomputed_step_that_outgrows_its_plan_is_watched_from_there_on(tmp_path, change):
    """A block's replay is watched only if its call was, since some operators then take another path."""

    class Branches(Block):
        def forward(self, hidden):
            return super().forward(hidden.clamp(min=-math.inf) if is_watched() else hidden)

    def make(width):
        model = Net(width, Branches)
        model.critic, model.watched = nn.Linear(8, 40 * width), []
        return model

    def step(model, batch):
        model.watched.append(is_watched())
        return change(model, batch) if len(model.watched) == 16 else model(batch)

    trained = compare(tmp_path, make, [4] * 16, step=step)
    assert not trained.model.watched[-1]
    assert (trained.stats.recomputes, trained.stats.offloads) == (16, 1)


def test_a_usual_step_that_outgrows_the_standing_reserve_stops_and_says_what_would_have_saved_it(tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        train(Net, [1] * 12, "cpu", tmp_path, step=with_burst(8, 2, "cpu"))
    assert 'offload="always"' in events(tmp_path, "oom")[0]["outcome"]
    assert compare(tmp_path, Net, [1] * 12, step=with_burst(8, 2, "cpu"), offload="always").stats.offloads == 1


def test_what_a_watched_step_added_is_given_back_and_the_rest_while_the_host_is_short(tmp_path, monkeypatch):
    free = {"bytes": GIB}
    monkeypatch.setattr("memguard.rescue.keeper.free_host_bytes", lambda: free["bytes"])
    monkeypatch.setattr("memguard.rescue.keeper._HOST_CHECK_SECONDS", 0)
    model, sizes = Net(32), []
    with Guard(model, memory_limit=ROOM["cpu"], dump_dir=tmp_path, recompute=False) as guard:
        for scale, free["bytes"] in [(5, GIB), (1, GIB), (1, GIB), (1, MIB), (1, MIB), (1, GIB), (1, GIB)]:
            guard.backward(batch_of(scale, "cpu"), model)
            sizes.append(reserve_of(guard).size_bytes / ROOM["cpu"])
    assert sizes[0] > 2
    assert sizes[2] == sizes[6] == 0.5
    assert sizes[4] <= 1 / 8


def test_a_pool_that_cannot_be_given_back_is_tried_ever_more_rarely(tmp_path, monkeypatch):
    """Each try empties the cache. Here a step takes a minute."""
    monkeypatch.setattr("memguard.rescue.keeper.time", SimpleNamespace(monotonic=itertools.count(60, 60).__next__))
    model, tries = Net(32), []
    with Guard(model, memory_limit=ROOM["cpu"], dump_dir=tmp_path, recompute=False) as guard:
        reserve_of(guard).shrink = lambda: tries.append(1)
        for scale in [5] + [0.1] * 30:
            guard.backward(batch_of(scale, "cpu"), model)
    assert 2 <= len(tries) <= 10


def calls_in_a_usual_step(run):
    """The median count of calls into memguard, and of its files, without the CPU meter's own. ``run(mark)`` trains."""
    root, steps = str(Path(memguard.__file__).parent), [[]]

    def profile(frame, event, _):
        name, caller = frame.f_code.co_filename, frame.f_back and frame.f_back.f_code.co_filename
        is_meters = any(each.endswith(("cpu.py", "modes.py")) for each in (name, caller or ""))
        if event == "call" and name.startswith(root) and not is_meters:
            steps[-1].append(name)

    sys.setprofile(profile)
    try:
        run(lambda: steps.append([]))
    finally:
        sys.setprofile(None)
    usual = sorted(steps[40:60], key=len)[10]
    return len(usual), len(set(usual))


def in_a_plain_loop(folder, mark):
    model = Toy()
    optimizer = model.configure_optimizers()
    with Guard(model, optimizer, memory_limit="256MiB", dump_dir=folder) as guard:
        for batch in guard.batches(loader(lengths(512))):
            mark()
            guard.backward(batch, model.loss)
            optimizer.step()
            optimizer.zero_grad()


def in_lightning(folder, mark):
    model = Toy()
    model.on_train_batch_start = lambda *_: mark()
    fit(folder, model, loader(lengths(512)), "256MiB")


@pytest.mark.parametrize("loop", [in_a_plain_loop, in_lightning])
def test_a_step_that_fits_takes_a_short_path(tmp_path, loop):
    calls, files = calls_in_a_usual_step(partial(loop, tmp_path))
    assert calls <= 180
    assert files <= 23  # On a GPU its meter and its reserve make two more.
