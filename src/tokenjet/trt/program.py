"""A compiled program: runs its steps on a card or in the evaluator, and saves itself."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils import _pytree as pytree

from tokenjet.trt import storage
from tokenjet.trt.errors import InputError, TensorRTError
from tokenjet.trt.evaluator import evaluate
from tokenjet.trt.fallback import Frame
from tokenjet.trt.plan import Engine, Plan, Report
from tokenjet.trt.runtime import LoadedEngine, require_card
from tokenjet.trt.signature import TensorRange, check_inputs, tensor_ranges

_RunEngine = Callable[[Engine, list[torch.Tensor]], list[torch.Tensor]]
_CPU = torch.device("cpu")


class Program:
    """What `compile` and `load` return. It takes and returns what the module did."""

    def __init__(self, contents: storage.Contents) -> None:
        self._contents = contents
        self._plan, self._tensors = contents.plan, contents.tensors
        self._engines: dict[tuple[str, torch.device], LoadedEngine] = {}
        self._last_stream: torch.cuda.Stream | None = None
        self._lock = threading.Lock()  # runs share the buffers and the execution contexts
        self._dead_after = _last_uses(contents.plan)

    @property
    def report(self) -> Report:
        return self._plan.report

    @property
    def inputs(self) -> list[TensorRange]:
        """Each tensor argument's `name`, `dtype`, `min_shape` and `max_shape`, in order."""
        return tensor_ranges(self._plan.signature)

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The program's own copy of each buffer that it mutates, on the device of the last run."""
        return {path: self._tensors[name] for name, path in self._plan.buffers.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Enqueues the program on the current stream of its CUDA arguments' device."""
        leaves = self._flatten(args, kwargs)
        on_card = (x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda)
        device = next(on_card, None)
        require_card(device)
        device = device or torch.device("cuda", torch.cuda.current_device())
        with self._lock, torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise TensorRTError(
                    "A program cannot be captured in a CUDA graph, as TensorRT may allocate and "
                    "compile during a run. Call it outside the capture."
                )
            stream = torch.cuda.current_stream()
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)  # buffers and scratch serve one run at a time
            self._last_stream = stream

            def run_engine(step: Engine, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
                if (key := (step.name, device)) not in self._engines:
                    self._engines[key] = LoadedEngine(step, self._tensors[step.name], device)
                return self._engines[key].run(inputs, stream.cuda_stream)

            return self._run(leaves, device, run_engine)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the same networks in NumPy, on CPU tensors."""
        run_engine = functools.partial(evaluate, tensors=self._tensors)
        with self._lock:
            self._wait_for_buffers()
            return self._run(self._flatten(args, kwargs), _CPU, run_engine)

    def save(self, path: str | os.PathLike[str], *, networks: bool = True) -> None:
        """Replaces `path` atomically. Without `networks`, it is smaller and cannot `evaluate`."""
        plan, names = self._plan, list(self._tensors)
        if not networks:
            steps = [
                replace(s, definition=None) if isinstance(s, Engine) else s for s in plan.steps
            ]
            engines = [step.name for step in steps if isinstance(step, Engine)]
            names = [*engines, *plan.constants, *plan.buffers]
            plan = replace(plan, steps=steps)
        with self._lock:
            self._wait_for_buffers()
            tensors = {name: self._tensors[name] for name in names}
            contents = dataclasses.replace(self._contents, plan=plan, tensors=tensors)
            storage.write(Path(path), contents)

    def _wait_for_buffers(self) -> None:
        """A copy to the CPU waits only for the current stream, which may not be the last run's."""
        if self._last_stream is not None:
            self._last_stream.synchronize()

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        spec = self._contents.in_spec
        try:
            return spec.flatten_up_to((args, kwargs))
        except ValueError:
            names = spec.unflatten([each.name for each in self._plan.signature.inputs])
            wanted = [*map(str, names[0]), *(f"{key}={name}" for key, name in names[1].items())]
            raise InputError(
                f"The program takes ({', '.join(wanted).replace(chr(39), '')}). "
                "Pass the same arguments, in the same containers, as when it was compiled."
            ) from None

    @torch.no_grad()
    def _run(self, leaves: list[Any], device: torch.device, run_engine: _RunEngine) -> Any:
        plan = self._plan
        symbols = check_inputs(plan.signature, leaves)
        values = {spec.name: leaf for spec, leaf in zip(plan.signature.inputs, leaves, strict=True)}
        self._check_memory(values, device)
        with torch.inference_mode(False):  # these outlive the caller's mode
            for name in (*plan.constants, *plan.buffers):
                values[name] = self._tensors[name] = self._tensors[name].to(device)
        targets = [values[name] for name in plan.writes]
        kept = {_storage(x) for x in (*targets, *(values[name] for name in plan.constants))}

        frame = Frame(values, symbols, device)
        for step, dead in zip(plan.steps, self._dead_after, strict=True):
            if isinstance(step, Engine):
                inputs = [values[name] for name in step.inputs] + [
                    torch.empty(symbols[name], dtype=torch.bool, device=device)
                    for name in step.lengths
                ]
                values.update(zip(step.outputs, run_engine(step, inputs), strict=True))
            else:
                frame.call(step)
            for name in dead:
                values.pop(name, None)

        def detached(x: Any) -> Any:
            """Not a view of a weight, or of what is about to be overwritten."""
            return x.clone() if isinstance(x, torch.Tensor) and _storage(x) in kept else x

        results = [detached(x) for x in frame.decode(plan.outputs)]
        updates = [detached(values[name]) for name in plan.writes.values()]
        for target, update in zip(targets, updates, strict=True):
            target.copy_(update)
        return self._contents.out_spec.unflatten(results)

    def _check_memory(self, inputs: dict[str, Any], device: torch.device) -> None:
        owners: dict[int, str] = {}
        for name, x in inputs.items():
            if not isinstance(x, torch.Tensor):
                continue
            if x.device != device:
                raise InputError(
                    f"{name} is on {x.device}, and this run is on {device}. Call the program "
                    "with tensors on one CUDA device, or .evaluate() with CPU tensors."
                )
            other = owners.setdefault(x.data_ptr(), name) if x.numel() else name
            if other != name and self._plan.writes.keys() & {name, other}:
                raise InputError(
                    f"{other} and {name} share memory, and the program writes to one of them. "
                    "Pass separate tensors."
                )


def load(path: str | os.PathLike[str]) -> Program:
    """Reads what `Program.save` wrote. It needs no card."""
    return Program(storage.read(Path(path)))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _last_uses(plan: Plan) -> list[list[str]]:
    """For each step, the values that nothing reads afterwards."""
    needed = {*plan.writes.values(), *pytree.tree_leaves(plan.outputs)}
    dead = []
    for step in reversed(plan.steps):
        dead.append([name for name in step.inputs if name not in needed])
        needed.update(step.inputs)
    return dead[::-1]
