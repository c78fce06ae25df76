"""Captures a callable as CUDA graphs with eager calls between them, and replays it."""

import copy
import dataclasses
import os
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from tokenjet.graphs.marks import ACTIVE, Mark
from tokenjet.graphs.weak import has_plain_memory, same_view, weak_ref
from tokenjet.ops.capture import Recorder

R = TypeVar("R")
Step = Callable[[], object]

_LIBRARIES = tuple(
    os.path.join(os.path.dirname(os.path.dirname(file)), folder, "")
    for file, folder in (
        (torch.__file__, "torch"),
        (torch.__file__, "triton"),
        (__file__, "graphs"),
        (__file__, "ops"),
    )
)


class CaptureError(RuntimeError):
    """A callable could not be captured. The stream, the pool and earlier graphs still work."""


class Graph(Generic[R]):
    """A captured callable.

    `output` is its result, with tensors held weakly. They hold a replay's values until any graph
    of the same pool runs.
    """

    def __init__(self, pool: "GraphPool", fn: Callable[[], R], steps: list[Step], output: R):
        self.output = output
        self._pool = pool
        self._fn = fn  # Its closure may be all that keeps the static buffers alive.
        self._steps = steps
        self._is_one_piece = len(steps) == 1 and not isinstance(steps[0], _EagerCall)
        self._mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad

    def replay(self) -> None:
        """Enqueues the pieces on the current stream, and calls the eager functions between them."""
        if self._pool.closed:
            raise RuntimeError("This graph's pool is closed. Capture it again in a new GraphPool.")
        if self._is_one_piece and torch.is_inference_mode_enabled():  # a mode takes time to enter
            self._steps[0]()
            return
        with self._mode():
            for step in self._steps:
                step()


class GraphPool:
    """A memory pool and a capture stream. Its graphs share memory, so run one at a time."""

    def __init__(self, device: torch.device | str | int = "cuda") -> None:
        device = torch.device(device)
        if not Recorder.supports(device):
            raise ValueError(
                f"Graphs need a CUDA device, but got {device}. Call the code directly."
            )
        self.closed = False
        self._recorder = Recorder(device)

    def capture(self, fn: Callable[[], R], *, full: bool = False, run: bool = False) -> Graph[R]:
        """Captures `fn`, which reads and writes buffers that the caller keeps at fixed addresses.

        Call `fn` once beforehand, so that kernels are compiled and libraries are set up. An eager
        function that may return something runs once here, after all that comes before it.

        Args:
            fn: The callable.
            full: Captures straight through eager functions, as one CUDA graph.
            run: Also has the effect of exactly one call of `fn`.
        """
        if self.closed:
            raise RuntimeError("This GraphPool is closed. Make a new one.")
        capture = _Capture(self._recorder)
        token = ACTIVE.set(None if full else capture)
        try:
            with torch.no_grad(), self._recorder.session():
                self._recorder.begin()
                result = fn()
                capture.end_piece()
                if run:
                    capture.catch_up()
                output = tree_map(capture.hold_result, result)
        except (CaptureError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CaptureError(_explain(error)) from error
        finally:
            ACTIVE.reset(token)
        return Graph(self, fn, capture.steps, output)

    def trim(self) -> None:
        """Returns PyTorch's cached memory to CUDA, where a capture can get at it."""
        self._recorder.trim()

    def close(self) -> None:
        """Frees the graphs and their memory. Their outputs must not be read afterwards."""
        self.closed = True
        self._recorder.close()


class _Capture:
    """The steps of one capture so far."""

    def __init__(self, recorder: Recorder) -> None:
        self.steps: list[Step] = []
        self._recorder = recorder
        self._not_run: list[Step] = []

    def end_piece(self) -> None:
        piece = self._recorder.end()
        if piece is not None:
            self.steps.append(piece.replay)
            self._not_run.append(piece.replay)

    def catch_up(self) -> None:
        token = ACTIVE.set(None)
        try:
            while self._not_run:
                self._not_run.pop(0)()
        finally:
            ACTIVE.reset(token)

    def hold(self, value: Any) -> Any:
        """Lets go of device tensors, so that the pool can reuse their memory once they are dead."""
        if type(value) is tuple:
            return tuple(map(self.hold, value))
        if isinstance(value, Tensor) and self._in_reach(value):
            return weak_ref(value)
        return value

    def hold_result(self, leaf: Any) -> Any:
        """As `hold`, and also inside a dataclass, which a pytree does not enter."""
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return self.hold(leaf)
        held = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            weak = tree_map(self.hold_result, getattr(leaf, field.name))
            object.__setattr__(held, field.name, weak)  # It may be frozen.
        return held

    def step_around(self, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.end_piece()
        call = _EagerCall(mark, self.hold(args), {k: self.hold(v) for k, v in kwargs.items()})
        self.steps.append(call)
        if mark.returns_none:
            self._not_run.append(call)
            self._recorder.begin()
            return None

        # Recorded pieces have not run, and what they leave unwritten could be used as indices.
        results: list[Any] = []
        self._not_run.append(lambda: results.append(mark.fn(*args, **kwargs)))
        try:
            self.catch_up()
        finally:
            self._recorder.begin()  # The caller may handle an error and go on.
        leaves, structure = tree_flatten(results.pop())
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        # Allocated inside the next piece, the buffers come from the pool.
        places = [self._place(leaf, inputs) for leaf in leaves]
        call.places = [self.hold(place) for place in places]
        call.in_place = [place is leaf for place, leaf in zip(places, leaves, strict=True)]
        self._not_run.append(lambda: call.store(leaves))
        return tree_unflatten(places, structure)

    def _place(self, leaf: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(leaf, Tensor) or any(same_view(leaf, given) for given in inputs):
            return leaf
        return torch.empty_like(leaf)

    def _in_reach(self, tensor: Tensor) -> bool:
        return tensor.device == self._recorder.device and has_plain_memory(tensor)


class _EagerCall:
    """Calls an eager function again, and puts its results where the next piece reads them."""

    def __init__(self, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.places: list[Any] = [None]
        self.in_place = [True]
        self._mark, self._args, self._kwargs = mark, args, kwargs

    def __call__(self) -> None:
        result = self._mark.fn(*self._args, **self._kwargs)
        if isinstance(result, Tensor):
            self.store([result])
        elif not (result is None and self._mark.returns_none):
            self.store(tree_leaves(result))

    def store(self, leaves: list[Any]) -> None:
        if len(leaves) != len(self.places):
            raise self._changed(f"{len(leaves)} values", f"{len(self.places)}")
        for leaf, place, in_place in zip(leaves, self.places, self.in_place, strict=True):
            if not (isinstance(leaf, Tensor) and isinstance(place, Tensor)):
                if type(leaf) is not type(place) or leaf != place:
                    raise self._changed(_describe(leaf), _describe(place))
            elif leaf.shape != place.shape or leaf.dtype != place.dtype:
                raise self._changed(_describe(leaf), _describe(place))
            elif not in_place:
                place.copy_(leaf)
            elif leaf.data_ptr() != place.data_ptr():
                raise self._changed("a new tensor", "one of its arguments")

    def _changed(self, now: str, then: str) -> RuntimeError:
        return RuntimeError(
            f"The eager function {self._mark.name} returned {now}, but {then} when it was "
            "captured. Only the contents of its tensors may change between calls."
        )


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _explain(error: Exception) -> str:
    """Names the custom op, if any, and the innermost line of the user's code."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "__torch_" not in f.name]
    ops = [f.filename[10:-1] for f in frames if f.filename.startswith("<entry of ")]
    users = [f for f in frames if not f.filename.startswith((*_LIBRARIES, "<entry of "))]
    place = f" in the op {ops[-1]}" if ops else ""
    if users:
        frame = users[-1]
        place += f" at `{frame.line}` ({frame.filename}:{frame.lineno}, in {frame.name})"
    reason = str(error).strip().partition("\n")[0]
    return (
        f"CUDA graph capture failed{place}: {type(error).__name__}: {reason}\n"
        "Code that waits for the GPU or copies from the host cannot be captured: move it to a "
        "function marked @graphs.eager. Call the code once before a capture, to set up libraries."
    )
