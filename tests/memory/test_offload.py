import weakref
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from memguard.memory.cpu import CpuMeter
from memguard.memory.cuda import CudaMeter
from memguard.memory.offload import Offloader
from memguard.units import GIB, KIB, MIB
from tests.ranks import run_ranks
from tests.toy import empty_gpu_cache

NO_LIMIT = 2**50
COMPILES = pytest.mark.skipif(torch.__version__ < "2.7", reason="a dispatch mode turns torch.compile off")


class Rig:
    """A meter, an offloader, and sizes for the device: an activation is one ``unit``, and 24 of them fit."""

    def __init__(self, device):
        self.device = torch.device(device)
        self.unit = 32 * MIB if device == "cuda" else 32 * KIB
        self.notices = []

    @contextmanager
    def metered(self, units=24, max_host_bytes=4 * GIB):
        if self.device.type == "cuda":
            empty_gpu_cache()
            cap_bytes = torch.cuda.memory_reserved() + units * self.unit
            torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
        self.meter = CudaMeter(self.device) if self.device.type == "cuda" else CpuMeter(units * self.unit)
        self.offloader = Offloader(self.meter, self.device, max_host_bytes, lambda kind, _: self.notices.append(kind))
        try:
            with closing(self.meter), self.meter.watching(()):
                self.start_bytes = self.meter.read().allocated_bytes
                yield self.offloader
        finally:
            self.offloader.release()
            if self.device.type == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0)

    def armed(self, module=None, units=None, retry=False):
        module = nn.Module() if module is None else module
        keep_under_bytes = NO_LIMIT if units is None else self.start_bytes + units * self.unit
        return self.offloader.armed(module, keep_under_bytes=keep_under_bytes, retry_operators=retry)

    def units(self):
        return (self.meter.read().allocated_bytes - self.start_bytes) / self.unit

    def input(self):
        torch.manual_seed(1)
        return torch.randn(self.unit // 64, 16, device=self.device, requires_grad=True)

    def model(self, layers=12):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1)) for _ in range(layers)
        ]
        return nn.Sequential(*blocks).to(self.device)

    def train(self, model, forward=None, context=None):
        """Everything that a step leaves behind."""
        x = self.input()
        with context or nullcontext():
            loss = (forward or call)(model, x).float().square().mean()
            loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        return [loss.detach(), *gradients, *model.buffers(), torch.rand(3, device=self.device), torch.rand(3)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def rig(request):
    return Rig(request.param)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def call(model, x):
    return model(x)


def mixed_precision(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x) + model(x)


def checkpointed(reentrant):
    def forward(model, x):
        for block in [*model] * 3:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return forward


FORWARDS = {"plain": call, "bf16": mixed_precision, "reentrant": checkpointed(True), "checkpoint": checkpointed(False)}


@pytest.mark.parametrize("how", [{"units": 8}, {"retry": True}], ids=["limit", "retry"])
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_a_step_that_does_not_fit_gives_the_same_bits(rig, forward, how):
    expected = rig.train(rig.model(), forward)
    with rig.metered(), pytest.raises(torch.OutOfMemoryError):
        rig.train(rig.model(), forward)
    model = rig.model()
    with rig.metered() as offloader:
        assert_identical(rig.train(model, forward, rig.armed(model, **how)), expected)
    assert offloader.moved_bytes >= offloader.peak_moved_bytes > 8 * rig.unit
    assert (offloader.ooms > 0, offloader.is_host_full, rig.notices) == ("retry" in how, False, [])


def waves(x, count=6):
    """Saves ``count`` tensors of the size of ``x`` that only autograd holds."""
    x = x * 1
    for _ in range(count):
        x = x.sin()
    return x


def gradient_of(function, rig):
    x = rig.input()
    function(x).sum().backward()
    return x.grad


def test_with_room_nothing_moves_and_the_allocator_is_seldom_read(rig, monkeypatch):
    with rig.metered(200) as offloader, rig.armed(units=190, retry=True):
        readings, read = [], rig.meter.read
        monkeypatch.setattr(rig.meter, "read", lambda: readings.append(1) or read())
        waves(rig.input(), 100).sum().backward()
        assert (offloader.moved_bytes, offloader.host_bytes) == (0, 0)
    assert len(readings) < 25


def test_the_oldest_move_first_and_no_more_than_needed(rig):
    with rig.metered() as offloader, rig.armed(units=6):
        x, storages = rig.input() * 1, []
        for _ in range(10):
            storages.append(weakref.ref(x.untyped_storage()))
            x = x.sin()
        assert [storage() is None for storage in storages] == [True] * 5 + [False] * 5
        assert offloader.moved_bytes == 5 * rig.unit


def test_what_others_hold_stays_where_it_is(rig):
    with rig.metered() as offloader, rig.armed(units=0):
        weight, batch = nn.Parameter(rig.input()), rig.input().detach()
        frozen = nn.Parameter(rig.input(), requires_grad=False)
        kept = weight.t() * batch.t() * frozen.t()
        (kept.sin() * kept.cos().detach().sum()).sum().backward(retain_graph=True)
        waves(weight, 1)
        assert offloader.moved_bytes == 0


def test_views_of_one_storage_move_once_and_keep_their_strides(rig):
    seen = []

    class SaveViews(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            whole = x * 2
            views = whole.t(), whole[5::2, 3:9], whole[7].expand(4, -1), whole.view(torch.int16)
            seen.append([(view.stride(), view.storage_offset(), view.dtype, view[:4, :4].tolist()) for view in views])
            ctx.save_for_backward(*views)
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            views = ctx.saved_tensors
            assert len({view.untyped_storage().data_ptr() for view in views}) == 1
            seen.append([(view.stride(), view.storage_offset(), view.dtype, view[:4, :4].tolist()) for view in views])

    with rig.metered() as offloader:
        with rig.armed(units=0):
            loss = SaveViews.apply(rig.input())
            waves(rig.input(), 1)
        assert offloader.moved_bytes == rig.unit
        loss.backward()
    assert seen[0] == seen[1]


@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("kind", ["moved", "kept", "small", "parameter"])
def test_a_saved_tensor_that_was_edited_still_raises(rig, kind, retry):
    with rig.metered(), rig.armed(units=0 if kind == "moved" else None, retry=retry):
        x = rig.input()
        saved = x if kind == "parameter" else x[:1, :1] * 2 if kind == "small" else x * 2
        loss = saved.sin().sum()
        saved.detach().add_(1)
        del saved
        loss = loss + waves(x).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class Tagged(torch.Tensor):
    pass


def twice(x):
    y = waves(x)
    y.sum().backward(retain_graph=True)
    return y


def penalty(x):
    (gradient,) = torch.autograd.grad(waves(x).sum(), x, create_graph=True)
    return gradient.square()


def sparse(x):
    return torch.sparse.mm(x[:16].relu().to_sparse(), waves(x).t())


def nested(layout):
    return lambda x: torch.nested.as_nested_tensor(list(waves(x).chunk(2)), layout=layout).relu().unbind()[1]


def quantized(x):
    class SaveQuantized(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].dequantize()

    return waves(SaveQuantized.apply(x))


def own_hooks(x):
    with saved_tensors_hooks(lambda tensor: tensor.detach().bfloat16(), lambda tensor: tensor.float()):
        x = waves(x)
    return waves(x)


UNUSUAL = {
    "retain_graph": twice,
    "double backward": penalty,
    "subclass": lambda x: waves(waves(x.as_subclass(Tagged)).as_subclass(torch.Tensor)),
    "sparse": sparse,
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "quantized": quantized,
    "conjugate": lambda x: waves((torch.complex(x, x * 2).conj() * torch.complex(x, x)).imag),
    "in place": lambda x: waves(waves(x)[1:].mul_(2).relu_()),
    "own hooks": own_hooks,
    "vmap": lambda x: waves(torch.vmap(waves)(x)),
    "torch.func.grad": lambda x: waves(waves(x) * torch.func.grad(lambda y: y.sin().sum())(x)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("function", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_tensors_and_graphs_get_their_gradient(rig, function, retry):
    if function is UNUSUAL["torch.func.grad"] and torch.__version__ < "2.8":
        pytest.skip("torch cannot tell whose hooks are set")
    expected = gradient_of(function, rig)
    with rig.metered(100) as offloader, rig.armed(units=0, retry=retry):
        assert torch.equal(gradient_of(function, rig), expected)
    assert offloader.moved_bytes > 0


def test_it_stands_aside_for_hooks_around_the_step(rig):
    packed = []
    hooks = saved_tensors_hooks(lambda x: packed.append(1) or x.detach(), lambda x: x)
    with rig.metered() as offloader, hooks, rig.armed(units=0, retry=True):
        gradient_of(waves, rig)
    assert (len(packed) >= 6, offloader.moved_bytes, rig.notices) == (True, 0, ["offload_hooks"])


class FailAfter(TorchDispatchMode):
    """Runs the first operator whose name holds ``name``, and then fails it."""

    def __init__(self, name, fail=None):
        super().__init__()
        self.name, self.fail, self.calls = name, fail, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.name in str(func):
            self.calls += 1
            if self.calls == 1:
                raise self.fail() if self.fail else torch.OutOfMemoryError("out of memory")
        return result


def normalize(x):
    layer = nn.BatchNorm1d(16, device=x.device)
    return [layer(x), layer.running_mean, layer.running_var]


def draw_from_own_generator(x):
    generator = torch.Generator(x.device).manual_seed(3)
    return [torch.poisson(x.abs(), generator), torch.rand(3, generator=generator, device=x.device)]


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
def test_an_operator_that_failed_late_leaves_no_trace(rig, name, function):
    expected = function(rig.input().detach())
    with rig.metered() as offloader, FailAfter(name) as mode, rig.armed(retry=True):
        _graph = waves(x := rig.input())
        assert_identical(function(x.detach()), expected)
    assert (offloader.ooms, mode.calls >= 2) == (1, True)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("add_", lambda x: x.add_(1)),
        ("_foreach_mul_", lambda x: torch._foreach_mul_([x], 2)),
        ("add.out", lambda x: torch.add(x, 1, out=x)),
    ],
)
def test_an_operator_that_may_have_edited_its_input_is_not_retried(rig, name, function):
    with rig.metered(), FailAfter(name) as mode, rig.armed(retry=True):
        _graph = waves(x := rig.input())
        with pytest.raises(torch.OutOfMemoryError):
            function(x.detach().clone())
    assert mode.calls == 1


@pytest.mark.parametrize("is_oom", [True, False])
def test_an_error_is_retried_only_if_the_allocator_failed(rig, is_oom):
    def fail():
        if is_oom:
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(100 * rig.unit, dtype=torch.uint8, device=rig.device)
        return RuntimeError("API call failed")

    outcome = nullcontext() if is_oom else pytest.raises(RuntimeError, match="API call failed")
    with rig.metered() as offloader, FailAfter("tanh", fail), rig.armed(retry=True), outcome:
        waves(rig.input()).tanh()
    assert offloader.ooms == is_oom


def test_a_storage_that_is_resized_gets_room_too(rig):
    with rig.metered() as offloader, rig.armed(retry=True):
        storage = torch.empty(0, device=rig.device).untyped_storage()
        _graph = waves(rig.input(), 16)
        storage.resize_(12 * rig.unit)
        with_storage = rig.units()
        storage.resize_(0)
        assert (offloader.ooms > 0, with_storage - rig.units()) == (True, 12)
    assert "resize_" not in vars(torch.UntypedStorage)


def test_room_is_made_for_a_tensor_that_comes_back(rig):
    expected = gradient_of(lambda x: waves(x, 30), rig)
    with rig.metered() as offloader:
        with rig.armed(units=0):
            first = waves(x := rig.input(), 30).sum()
        with rig.armed(retry=True):
            _second = waves(x, 20)
            first.backward()
        assert torch.equal(x.grad, expected)
        assert offloader.ooms > 0


@pytest.mark.parametrize("how", [{"units": 8}, {"retry": True}], ids=["limit", "retry"])
def test_at_the_hosts_bound_the_oom_propagates_and_nothing_is_left(rig, how):
    bound_bytes = 5 * rig.unit + 1000
    with rig.metered(max_host_bytes=bound_bytes) as offloader:
        with pytest.raises(torch.OutOfMemoryError), rig.armed(**how):
            waves(rig.input(), 40)
        assert (offloader.is_host_full, offloader.peak_moved_bytes) == (True, 5 * rig.unit)
        assert 5 * rig.unit <= offloader.host_bytes <= bound_bytes
        assert rig.units() == 0
        with rig.armed(units=4):
            gradient_of(waves, rig)
        assert not offloader.is_host_full
        offloader.release()
        assert offloader.host_bytes == 0


def test_host_buffers_are_reused_and_a_live_graph_keeps_its_own(rig):
    expected, sizes = gradient_of(waves, rig), set()
    with rig.metered() as offloader:
        for _ in range(3):
            with rig.armed(units=0):
                loss = waves(x := rig.input()).sum()
            sizes.add(offloader.host_bytes)
            offloader.release()
            loss.backward()
            assert torch.equal(x.grad, expected)
    assert (len(sizes), offloader.host_bytes) == (1, 0)


@COMPILES
def test_compiled_layers_are_compiled_once_and_offloaded_between(rig):
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch._dynamo.utils import counters

    def layer(x):
        x = waves(x, 2)
        torch._dynamo.graph_break()
        return torch.compiler.disable(torch.cos, recursive=False)(x).exp()

    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=backend)

    def forward(x):
        for _ in range(10):
            x = compiled(x * 1)
        return x

    expected = gradient_of(forward, rig)
    frames = backend.frame_count, counters["frames"]["total"]
    for retry in (False, True):
        with rig.metered() as offloader, rig.armed(units=8, retry=retry):
            assert torch.equal(gradient_of(forward, rig), expected)
        assert offloader.moved_bytes > 0
    assert backend.frame_count == frames[0]
    assert counters["frames"]["total"] <= frames[1] + 2


@COMPILES
def test_it_says_that_it_cannot_reach_into_a_model_compiled_whole(rig):
    model = torch.compile(rig.model(), backend="aot_eager")
    with rig.metered(), pytest.raises(torch.OutOfMemoryError), rig.armed(model, units=8, retry=True):
        model(rig.input())
    assert rig.notices == ["offload_compiled"]


@pytest.mark.cuda
def test_tensors_made_on_a_busy_side_stream_are_copied_after_they_are_written():
    rig, side = Rig("cuda"), torch.cuda.Stream()

    def forward(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            slow = waves(x, 4)
        quick = waves(x, 12)
        torch.cuda.current_stream().wait_stream(side)
        return slow + quick

    expected = gradient_of(forward, rig)
    with rig.metered(60) as offloader:
        for _ in range(2):  # Pinning waits for the device, so only the second round can race.
            with rig.armed(units=8):
                assert torch.equal(gradient_of(forward, rig), expected)
    assert offloader.moved_bytes > 4 * rig.unit


@pytest.mark.cuda
def test_pinned_memory_is_bounded_and_given_back():
    def pinned_bytes():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    rig, bound_bytes = Rig("cuda"), 300 * MIB
    with rig.metered(max_host_bytes=bound_bytes) as offloader:
        torch._C._host_emptyCache()
        before_bytes = pinned_bytes()
        with rig.armed(units=0):
            gradient_of(lambda x: waves(x, 14), rig)
        assert 256 * MIB < pinned_bytes() - before_bytes <= bound_bytes
        offloader.release()
        assert pinned_bytes() == before_bytes


def train_distributed(rank, folder, strategy):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
    rig, results = Rig("cpu"), []
    for how in (None, {"units": 8}, {"retry": True}):
        with rig.metered(24 if how and rank == 1 else 1000) as offloader:
            model = rig.model()
            if strategy == "ddp":
                model = nn.parallel.DistributedDataParallel(model)
            else:
                mesh = init_device_mesh("cpu", (2,))
                for module in (*model, model):
                    fully_shard(module, mesh=mesh)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(2):
                with rig.armed(model, **how) if how else nullcontext():
                    model(rig.input() + rank).square().mean().backward()
                    optimizer.step()
                optimizer.zero_grad()
        weights = [each.to_local() if strategy == "fsdp2" else each for each in model.parameters()]
        results.append(
            (torch.cat([each.flatten() for each in weights]).tolist(), offloader.moved_bytes, offloader.ooms)
        )
    return results


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_one_rank_offloads_and_both_get_the_weights_of_an_uncapped_run(tmp_path, strategy):
    roomy, capped = (outcome.value for outcome in run_ranks(train_distributed, tmp_path, strategy))
    for plain, limited, retried in (roomy, capped):
        assert plain[0] == limited[0] == retried[0]
    assert (roomy[2][1:], min(*capped[2][1:], capped[1][1]) > 0) == ((0, 0), True)
