"""Each of torch's private names is used once, so that a release which moves one fails here, and not in a run."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.fully_sharded_data_parallel import FSDP_WRAPPED_MODULE
from torch.nn.utils import parametrize

from memguard.private import torch as private


def test_tensors():
    tensor = torch.full((4,), 2.0, requires_grad=True)
    tensor.register_hook(lambda gradient: gradient)
    tensor.detach().add_(1)
    assert (private.version_of(tensor), private.hook_count(tensor)) == (1, 1)
    assert [(norm.item(), norm.dtype) for norm in private.norms_of([tensor])] == [(6, torch.float64)]


def test_function_modes():
    with torch.device("meta"):
        modes = private.function_modes()
    private.set_function_modes(modes)
    device = torch.ones(1).device
    private.set_function_modes([])
    assert (device.type, torch.ones(1).device.type) == ("meta", "cpu")


def test_an_operator_past_the_dispatch_modes():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    tensor = torch.ones(2)
    with Noting():
        with private.without_dispatch():
            tensor.detach()
        tensor.neg()
    assert seen == [torch.ops.aten.neg.default]


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_inside_a_backward(keeps_graph):
    tensor, seen = torch.ones(1, requires_grad=True), []

    def look(gradient):
        private.after_backward(lambda: seen.append("after"))
        seen.extend([private.is_in_backward(), private.backward_keeps_graph()])

    tensor.register_hook(look)
    (2 * tensor).sum().backward(retain_graph=keeps_graph)
    assert seen == [True, keeps_graph, "after"]
    assert not private.is_in_backward()


def test_what_the_graph_keeps():
    tensor, divisor = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    assert private.saved_by((tensor / divisor).grad_fn, "other") is divisor
    assert private.saved_by(tensor.mean().grad_fn, "self_sym_numel") == 3
    assert private.result_shapes((tensor / divisor).grad_fn) == [[3]]
    with torch.autograd.graph.save_on_cpu():
        assert (private.saved_by((tensor / divisor).grad_fn, "other") is None) == private.SHOWS_SAVED_HOOKS
    assert not private.has_accumulation_hooks(tensor)
    tensor.register_post_accumulate_grad_hook(print)
    assert private.has_accumulation_hooks(tensor)


def test_saved_tensor_hooks():
    with torch.autograd.graph.saved_tensors_hooks(abs, round):
        with private.without_saved_tensor_hooks():
            assert private.saved_tensor_hooks() is None
        assert private.saved_tensor_hooks() == (abs, round)
    with torch.autograd.graph.disable_saved_tensors_hooks("not now"):
        assert not private.are_saved_tensor_hooks_allowed()
    assert private.are_saved_tensor_hooks_allowed()


def test_the_switch_of_cudnn():
    get, put = private.CUDNN_SWITCH
    put(False)
    try:
        assert (get(), torch.backends.cudnn.enabled) == (False, False)
    finally:
        put(True)


def test_modules():
    layer = nn.BatchNorm1d(2).eval()
    model = nn.Sequential(layer)
    assert private.children_of(model) == {"0": layer}
    assert list(private.own_parameters(layer)) == ["weight", "bias"]
    assert list(map(id, private.own_weights(layer))) == list(map(id, [*layer.parameters(), *layer.buffers()]))
    assert [len(vars(layer)[name]) for name in private.MODULE_TABLES] == [2, 3, 0]
    assert getattr(torch.compile(model, backend="eager"), private.COMPILED_CHILD) is model
    assert private.FSDP_CHILD == FSDP_WRAPPED_MODULE
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm)
    layer.register_buffer("scratch", None, persistent=False)
    assert [private.is_saved_buffer(layer, name) for name in ("running_mean", "scratch", "eps")] == [True, False, False]
    setattr(layer, private.CALL_OVERRIDE, len)
    assert layer(torch.ones(3, 2)) == 3
    assert private.plain_call(layer)(torch.ones(3, 2)).shape == (3, 2)
    private.set_children(model, {})
    assert list(model.children()) == []


def test_transforms():
    assert torch.func.vmap(lambda row: row * private.is_in_transform())(torch.ones(1)) == 1
    assert not private.is_in_transform()
    with torch.autograd.forward_ad.dual_level():
        assert private.is_in_forward_mode()
    assert not private.is_in_forward_mode()


def test_saved_results():
    weights = torch.ones(2, 2, requires_grad=True)
    results = weights, weights + 1, (weights + 1).relu_(), weights.tanh().t()
    assert list(map(private.is_saved_result, results)) == [False, False, True, True]


def test_versions_can_be_preserved():
    tensors = torch.ones(1), torch.ones(1)
    with private.preserving_versions(tensors):
        assert private.version_of(tensors[1].add_(1)) == 1
    assert private.version_of(tensors[1]) == 0


def test_hooks():
    layer = nn.Linear(1, 1)
    assert (private.module_hooks(layer), private.has_global_module_hooks()) == ([], False)
    with layer.register_forward_hook(print), nn.modules.module.register_module_forward_hook(print):
        assert private.module_hooks(layer) == [print]
        assert private.has_global_module_hooks()
    with parametrize.cached():
        assert private.are_parametrizations_cached()
    assert not private.are_parametrizations_cached()
    assert private.takes_step_hooks(torch.optim.SGD(layer.parameters()))
    assert not private.takes_step_hooks(object.__new__(torch.optim.SGD))


def test_operators():
    add, equal = torch.ops.aten.add_.Tensor, torch.ops.aten.equal.default
    assert private.schema_of(add).arguments[0].alias_info.is_write
    assert private.schema_of(torch.ops.higher_order.cond) is None
    assert list(map(private.takes_numbers_for_tensors, (add, equal))) == [True, False]
    assert private.operator_name(add) == "add_"
    collectives = torch.ops.c10d.allreduce_.default, torch.ops._c10d_functional.all_reduce.default
    assert list(map(private.is_collective, (add, *collectives))) == [False, True, True]
    assert collectives[1].namespace == private.FUNCTIONAL_COLLECTIVES


def test_the_stack_of_modes():
    seen = []

    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **(kwargs or {}))

    with Mode() as outer, Mode() as inner:
        private.reorder_modes(lambda stack: stack[::-1])
        torch.ones(1)
        with private.without_modes():
            torch.ones(1)
        private.reorder_modes(lambda stack: stack[::-1])
    assert seen == [outer, inner]


def test_the_compiler():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def spared(tensor):
        return tensor + 1

    compiled = torch.compile(lambda tensor: tensor + private.is_compiler_active(), backend=count)
    assert (compiled(torch.zeros(())), private.is_compiler_active(), len(graphs)) == (1, False, 1)
    assert list(map(private.is_compiled, (compiled, spared))) == [True, False]
    private.never_compile(spared)
    assert (torch.compile(spared, backend=count)(torch.zeros(())), len(graphs)) == (1, 1)


@pytest.mark.slow
def test_inductors_allocations_in_code_that_is_loaded_before_and_after():
    sizes = []

    def allocate(device_type, size, stride, dtype):
        sizes.append(size)
        return torch.empty_strided(size, stride, dtype=dtype, device=device_type)

    before, after = torch.compile(lambda tensor: tensor @ tensor), torch.compile(lambda tensor: tensor.T @ tensor)
    before(torch.ones(20, 20))
    assert private.is_inductor_loaded()
    private.set_inductor_allocator(allocate)
    try:
        before(torch.ones(20, 20)), after(torch.ones(30, 30))
    finally:
        private.set_inductor_allocator(None)
    before(torch.ones(20, 20)), after(torch.ones(30, 30))
    assert sizes == [(20, 20), (30, 30)]


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=7))
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("group_of_one")
def test_process_groups():
    private.default_store().set("key", "value")
    assert private.default_store().get("key") == b"value"
    assert private.default_timeout(torch.device("cpu")) == timedelta(seconds=7)
    assert private.collective_count() == []  # tests/test_ranks.py has groups of two.


@pytest.mark.usefixtures("group_of_one")
def test_ddp():
    ddp, synced = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), []
    ddp.register_comm_hook(None, lambda state, bucket: synced.append(1) or allreduce_hook(state, bucket))
    assert (private.counts_steps(ddp), private.has_usual_reducer(ddp)) == (False, True)
    private.before_ddp_forward(ddp)
    private.after_ddp_forward(ddp, ddp.module(torch.ones(1)).sum()).backward()
    assert synced == [1]
    with ddp.join():
        assert private.counts_steps(ddp)


@pytest.mark.usefixtures("group_of_one")
def test_fsdp2():
    layer = fully_shard(nn.Linear(2, 1), mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
    assert type(private.local_shard(shard := layer.weight)) is not type(shard)
    assert isinstance(fully_shard.state(layer), private.composable_state_class())
    with pytest.raises(RuntimeError):
        layer(torch.ones(3))
    private.mark_fsdp2_idle(layer)
    layer.reshard()
    assert layer.weight is shard


@pytest.mark.cuda
def test_the_cuda_allocator():
    """The pools of tests/rescue/ use ``custom_allocator``."""
    private.configure_allocator("garbage_collection_threshold:0.99")
    private.record_allocations(max_entries=10)
    try:
        torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
        snapshot, with_workspace_bytes = private.allocator_snapshot(0), torch.cuda.memory_allocated()
    finally:
        private.record_allocations(enabled=None)
        private.configure_allocator("")
    assert snapshot["allocator_settings"]["garbage_collection_threshold"] == 0.99
    assert snapshot["device_traces"][0]
    with private.hiding_allocated(0, 512):
        assert torch.cuda.memory_allocated() == with_workspace_bytes - 512
    private.free_cublas_workspaces()
    assert torch.cuda.memory_allocated() < with_workspace_bytes


def test_dataloaders():
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert private.pin_memory({"batch": Batch()}) == {"batch": "pinned"}
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    first = iter(loader)
    assert iter(loader) is first
    assert type(first).__next__ is private.LoaderIterator.__next__
    private.drop_iterator(loader)
    assert iter(loader) is not first
