"""Running engines. On a supported card, `checks.agree` also runs every converter's test there."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from torch.export import Dim

from tests.trt.checks import compile_function, has_card, whole
from tokenjet import trt
from tokenjet.trt import runtime
from tokenjet.trt.library import trt as tensorrt
from tokenjet.trt.plan import Engine

needs_card = pytest.mark.skipif(not has_card(), reason="needs a card that TensorRT for RTX runs on")


def function(cache, index, values):
    cache[:, index] = values
    return cache.sort(1).values * 2


def make(b, n, device="cpu"):
    return [x.to(device) for x in (whole(b, 8), torch.randperm(8)[:n], whole(b, n))]


@pytest.fixture(scope="module")
def program():
    b, n = Dim("b", min=1, max=4), Dim("n", max=8)
    return compile_function(function, make(2, 3), ({0: b}, {0: n}, {0: b, 1: n}))


def test_without_cuda_a_call_says_so_and_computes_nothing(program, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cache = torch.zeros(2, 8)
    with pytest.raises(trt.TensorRTError, match=r"no CUDA device.*evaluate"):
        program(cache, torch.tensor([1]), torch.ones(2, 1))
    assert not cache.any()


def test_an_unsupported_card_is_named(program, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    with pytest.raises(trt.TensorRTError, match=r"NVIDIA H100 has 9\.0"):
        program(*make(2, 3))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where TensorRT cannot run")
def test_tensorrts_own_refusal_is_reported(program):
    step = program._plan.steps[0]
    with pytest.raises(trt.TensorRTError, match="cannot run this engine here"):
        runtime.LoadedEngine(step, program._tensors[step.name], torch.device("cpu"))


def test_every_tensor_is_bound_dense_aligned_and_apart_before_the_launch(monkeypatch):
    context = mock.create_autospec(tensorrt.IExecutionContext, instance=True)
    context.get_tensor_shape.side_effect = lambda name: tensorrt.Dims([0, 3])
    loader = mock.create_autospec(tensorrt.Runtime, instance=True)
    loader.engine_header_size = 64
    loader.get_engine_validity.return_value = tensorrt.EngineValidity.VALID, 0
    loader.deserialize_cuda_engine.return_value = mock.create_autospec(tensorrt.ICudaEngine)
    loader.deserialize_cuda_engine.return_value.create_execution_context.return_value = context
    monkeypatch.setattr(runtime, "_runtime", lambda: loader)
    step = Engine("engine", ["strided", "offset"], ["empty"], ["out"], ["float16"], None)
    engine = runtime.LoadedEngine(step, torch.zeros(99, dtype=torch.uint8), torch.device("cpu"))
    inputs = [whole(3, 2).T, whole(5)[1:], torch.empty(0)]

    (out,) = engine.run(inputs, stream=7)

    assert (out.shape, out.dtype) == ((0, 3), torch.float16)
    shapes = dict(call.args for call in context.set_input_shape.call_args_list)
    assert shapes == {"strided": (2, 3), "offset": (4,), "empty": (0,)}
    addresses = {call.args[1] for call in context.set_tensor_address.call_args_list}
    assert len(addresses - {x.data_ptr() for x in inputs}) == 4
    assert context.mock_calls[-2] == mock.call.execute_async_v3(7)  # the last tests its result
    context.execute_async_v3.return_value = False
    with pytest.raises(trt.TensorRTError, match="could not run the engine"):
        engine.run(inputs, stream=7)


def test_the_runtime_config_lives_as_long_as_its_context(monkeypatch):
    configs = weakref.WeakSet()

    class Loader:
        engine_header_size = 64

        def get_engine_validity(self, header):
            return tensorrt.EngineValidity.VALID, 0

        def create_runtime_config(self):
            configs.add(config := Loader())
            return config

        deserialize_cuda_engine = create_execution_context = lambda self, _: self

    monkeypatch.setattr(runtime, "_runtime", Loader)
    step = Engine("engine", [], [], [], [], None)
    engine = runtime.LoadedEngine(step, torch.zeros(99, dtype=torch.uint8), torch.device("cpu"))
    assert engine and len(configs) == 1


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for `torch.cuda`, for programs whose steps are not run."""
    cuda = mock.Mock()
    cuda.get_device_capability.return_value = 8, 9
    cuda.current_device.return_value = 0
    cuda.device = contextlib.nullcontext
    cuda.is_current_stream_capturing.return_value = False
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(trt.Program, "_run", mock.Mock())
    return cuda


def test_each_use_of_the_buffers_waits_for_the_last_runs_stream(program, cuda, tmp_path):
    program, first, second = trt.Program(program._contents), mock.Mock(), mock.Mock()
    for stream in first, first, second:
        cuda.current_stream.return_value = stream
        program(*make(2, 3))
    program.evaluate(*make(2, 3))
    program.save(tmp_path / "program")
    assert first.mock_calls == []
    assert second.mock_calls == [mock.call.wait_stream(first), *[mock.call.synchronize()] * 2]


def test_capture_in_a_cuda_graph_is_refused(program, cuda):
    cuda.is_current_stream_capturing.return_value = True
    with pytest.raises(trt.TensorRTError, match="cannot be captured"):
        program(*make(2, 3))


@pytest.mark.gpu
@needs_card
def test_a_loaded_program_runs_at_every_size(program, tmp_path):
    program.save(tmp_path / "program", networks=False)
    loaded = trt.load(tmp_path / "program")
    for size in (1, 1), (4, 8), (2, 0), (3, 5):
        args = make(*size, "cuda")
        twins = [x.clone() for x in args]
        torch.testing.assert_close((loaded(*args), args), (function(*twins), twins))
    with pytest.raises(trt.InputError, match="is on cpu"):
        loaded(*make(2, 3))


@pytest.mark.gpu
@needs_card
def test_engines_run_on_the_current_stream(program):
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            cache, index, values = make(4, 8, "cuda")
            program(cache, index, values)  # loads the engines
            torch.cuda._sleep(100_000_000)
            values.fill_(3)  # on any other stream, the engine would not wait for this
            assert program(cache, index, values).eq(6).all()


@pytest.mark.gpu
@needs_card
def test_buffers_follow_the_program_between_the_card_and_the_evaluator():
    module = torch.nn.Module()
    module.register_buffer("total", torch.zeros(2))
    module.forward = lambda x: module.total.add_(x) * 1
    program, x = trt.compile(module, (torch.ones(2),)), torch.ones(2)
    totals = [program(x.cuda()), program.evaluate(x), program(x.cuda())]
    assert [total[0].item() for total in totals] == [1, 2, 3]
