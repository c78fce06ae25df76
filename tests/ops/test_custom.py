"""A custom op is a direct call in eager code, and one operator to everything that watches."""

import copy
import importlib
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tokenjet import ops


@ops.custom_op("test_custom::mix", mutates_args=["total"])
def mix(
    x: Tensor,
    others: list[Tensor],
    total: Tensor | None = None,
    scale: float = 2.0,
    dtype: torch.dtype = torch.float32,
    *,
    how: str = "add",
) -> tuple[Tensor, Tensor]:
    """Uses every kind of argument."""
    y = x * scale + sum(others) * (1 if how == "add" else -1)
    if total is not None:
        total.add_(y)
    return y.to(dtype), -y


@mix.register_fake
def _(x, others, total, scale, dtype, *, how):
    return torch.empty_like(x, dtype=dtype), torch.empty_like(x)


def define(name, **options):
    @ops.custom_op(f"test_custom::{name}", **options)
    def double(x: Tensor) -> Tensor:
        return x * 2

    return double


double = define("double")
double.register_fake(torch.empty_like)
X = torch.arange(3.0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_plain_tensors_skip_the_dispatcher(device, mode, monkeypatch):
    monkeypatch.setattr(mix, "overload", SimpleNamespace(_schema=mix.overload._schema))
    monkeypatch.setattr(mix, "_run", None)
    with mode():
        x, total = X.to(device), torch.zeros(3, device=device)
        weight = torch.nn.Parameter(x, requires_grad=mode is not torch.enable_grad)
        assert mix(weight, (x, x), total=total, how="sub", scale=3)[0].tolist() == [0, 1, 2]
    assert total.tolist() == [0, 1, 2]


def test_each_device_gets_its_kernel_on_both_routes(device):
    op = define("by_device")

    def triple(renamed):
        return renamed * 3

    assert op.register_kernel("CUDA")(triple) is triple
    x, factor = X.to(device), 3 if device == "cuda" else 2
    assert_close([op(x), torch.ops.test_custom.by_device(x)], [x * factor] * 2)
    assert_close(op.reference(x), x * 2)


def test_a_kernel_gets_the_defaults_that_the_dispatcher_drops():
    @ops.custom_op("test_custom::defaults")
    def op(self: Tensor, type: int = 4, *, flag: bool = True) -> Tensor:
        raise AssertionError("another kernel was registered")

    op.register_kernel("cpu", lambda x, n, *, flag: x + n + flag)
    assert_close([op(self=X), op.overload(X), op.overload(X, 4)], [X + 5] * 3)


def test_ops_without_a_required_tensor(device):
    @ops.custom_op("test_custom::ones")
    def ones(like: Tensor | None, more: list[Tensor | None], device: torch.device) -> Tensor:
        return torch.zeros(1)

    ones.register_kernel(device, lambda like, more, device: torch.ones(1))
    x, cpu = X.to(device), torch.device("cpu")
    assert ones(x, [], cpu) == ones(None, [None, x], cpu) == ones(None, [], x.device) == 1


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_later_tensor_off_the_cpu_decides_the_device(other):
    @ops.custom_op("test_custom::mixed", device_types="cpu")
    def op(lengths: Tensor, x: Tensor) -> Tensor:
        raise AssertionError("the CPU kernel ran")

    op.register_kernel("cuda", op.register_fake(lambda lengths, x: x + 1))
    assert op(X, X.to(other)).device.type == other


def test_modes_see_one_op():
    seen = []

    def note(self, op, types, args=(), kwargs=None):
        seen.append(op)
        return op(*args, **(kwargs or {}))

    class Dispatch(TorchDispatchMode):
        __torch_dispatch__ = note

    class Function(TorchFunctionMode):
        __torch_function__ = note

    for mode in (Dispatch, Function):
        with mode():
            double(X)
    assert seen == [torch.ops.test_custom.double.default] * 2


def test_subclasses_see_one_op_also_inside_a_list():
    seen = []

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, op, types, args=(), kwargs=None):
            seen.append(op)

    mix(X, [X, X.as_subclass(Watched)]), mix(X, [], X.as_subclass(Watched))
    assert seen == [mix.overload] * 2
    assert_close(double(TwoTensor(X, -X)).b, X * -2)


@pytest.mark.filterwarnings("ignore")
def test_the_profiler_vmap_and_tracers_see_one_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        double(X)
    assert "test_custom::double" in [event.name for event in profile.events()]
    assert "test_custom.double" in make_fx(lambda x: double(x))(X).code
    assert "test_custom::double" in str(torch.jit.trace(lambda x: double(x), X).graph)
    op = define("unbatched")
    op.register_kernel("cpu", lambda x: torch.tensor(x.tolist()) * 2)
    assert_close(torch.vmap(op)(X), X * 2)


class Mixer(torch.nn.Module):
    def forward(self, x, total):
        y, _ = mix(x, [x, x], total, how="sub", scale=5.0)
        return mix(y, [], dtype=torch.float64)[0]


@pytest.mark.parametrize("tracer", ["compile", "export", "strict export"])
def test_compile_and_export_keep_the_op_without_a_break(tracer):
    total, code = torch.zeros(3), []
    if tracer == "compile":
        record = lambda graph, _: code.append(graph.code) or graph  # noqa: E731
        traced = torch.compile(Mixer(), backend=record, fullgraph=True)
    else:
        traced = torch.export.export(Mixer(), (X, total), strict="strict" in tracer).module()
        code.append(traced.code)
    assert_close((traced(X, total), total), (X.double() * 6, X * 3))
    assert code[0].count("torch.ops.test_custom.mix.default(") == 2


def test_opcheck_passes():
    results = torch.library.opcheck(mix.overload, (X, [X + 1], X + 2), {"how": "sub"})
    assert set(results.values()) == {"SUCCESS"}


def test_tracing_without_a_fake_fails_and_never_runs_the_body():
    ran = []

    @ops.custom_op("test_custom::no_fake")
    def no_fake(x: Tensor) -> Tensor:
        ran.append(x)
        return x + 1

    for trace in (
        lambda: no_fake(X.to("meta")),
        lambda: make_fx(lambda x: no_fake(x), tracing_mode="fake")(X),
        lambda: torch.compile(lambda x: no_fake(x), backend="eager", fullgraph=True)(X),
    ):
        with pytest.raises(Exception, match=r"has no fake.*no_fake.register_fake"):
            trace()
    assert not ran


def test_an_input_that_requires_grad_is_refused():
    leaf = torch.ones(3, requires_grad=True)
    for call in (
        lambda: double(leaf),
        lambda: double.overload(leaf),
        lambda: mix(X, [leaf]),
        lambda: torch.compile(lambda x: double(x), backend="eager", fullgraph=True)(leaf),
    ):
        with pytest.raises(Exception, match="no backward, but an input requires grad"):
            call()


def test_autograd_notices_a_write_that_pytorch_did_not_make():
    @ops.custom_op("test_custom::raw_write", mutates_args=["xs"])
    def raw_write(xs: list[Tensor]) -> None:
        xs[0].numpy()[:] = 0

    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    raw_write([saved])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("devices", ["cuda", "CUDA", ["cuda", "xpu"]])
def test_a_tensor_on_another_device_gets_a_clear_error(devices):
    op = define("gpu_only", device_types=devices)
    for call in (op, op.overload):
        with pytest.raises(NotImplementedError, match=r"on cpu, and has a kernel only for cuda"):
            call(X)


@pytest.mark.parametrize("devices", ["cdua", "cuda:0", "", "meta", [], ["cpu", "gpu"], [0], 0])
def test_a_mistyped_device_fails_at_registration(devices):
    with pytest.raises(ValueError, match="Give a device type"):
        ops.custom_op("test_custom::never", device_types=devices)
    with pytest.raises(ValueError, match="Give a device type"):
        double.register_kernel(devices)


def test_bad_definitions_are_refused():
    def late_tensor(*, x: Tensor) -> None: ...

    with pytest.raises(ValueError, match="namespace::op"):
        ops.custom_op("double")
    with pytest.raises(ValueError, match="keyword-only tensor 'x'"):
        ops.custom_op("test_custom::late")(late_tensor)
    with pytest.raises(ValueError, match="missing"):
        define("typo", mutates_args=["missing"])


def test_an_op_looks_like_its_function():
    assert (mix.__name__, mix.__doc__) == ("mix", "Uses every kind of argument.")
    assert inspect.signature(mix) == inspect.signature(mix.reference)
    assert copy.deepcopy(mix) is mix and mix in ops.registered_ops()
    with pytest.raises(TypeError, match=r"test_custom::mix\(\) missing .* 'others'"):
        mix(X)
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor' for argument 'x'"):
        mix(1.0, [])


MODULE = """
from torch import Tensor
from tokenjet import ops

@ops.custom_op("test_custom::{name}")
def op(x: Tensor{extra}) -> Tensor:
    return x + {added}
"""


def test_reloading_a_module_updates_its_ops(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    file = tmp_path / "reloaded.py"
    file.write_text(MODULE.format(name="reloaded", extra="", added=1))
    module = importlib.import_module("reloaded")
    imported = module.op
    imported.register_fake(lambda x: torch.empty_like(x))

    file.write_text(MODULE.format(name="reloaded", extra="", added=2))
    importlib.reload(module)
    assert_close([imported(X), module.op(X), torch.ops.test_custom.reloaded(X)], [X + 2] * 3)
    assert module.op(X.to("meta")).is_meta

    file.write_text(MODULE.format(name="reloaded", extra=", n: int = 3", added="n"))
    importlib.reload(module)
    assert_close([imported(X), torch.ops.test_custom.reloaded(X, 4)], [X + 3, X + 4])

    file.write_text(MODULE.format(name="double", extra="", added=1))
    with pytest.raises(ValueError, match="already defined in"):
        importlib.reload(module)
