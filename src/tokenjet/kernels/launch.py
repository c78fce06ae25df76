"""The one door to Triton: importing it, launching kernels, and compiling them ahead of use."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tokenjet.core.compilers import Compilers, count_threads, find_compilers

try:
    import triton
    import triton.language as tl
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import ampere, hopper
    from triton.experimental.gluon.nvidia import hopper as hopper_host
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # Triton is for Linux only, and the CPU path runs without it.
    triton = tl = gluon = gl = ampere = hopper = hopper_host = TensorDescriptor = None

if gl is not None and not hasattr(gl, "thread_barrier"):  # Triton 3.7 renamed it
    gl.thread_barrier = gl.barrier

# What a kernel pulls into L2 while those ahead of it finish. More measured slower.
PREFETCH_BYTES = 4 << 20

_compiled_ahead: ContextVar[list[Any] | None] = ContextVar("compiled_ahead", default=None)
_compiled: dict[Hashable, Any] = {}  # by kernel, device, and all that Triton specializes on
_front_end = threading.Lock()
_compilers: ContextVar[Compilers | None] = ContextVar("compilers", default=None)  # of a thread


@dataclass(frozen=True, slots=True)
class Card:
    """What a launch needs to know about the GPU. A CPU has a capability of 0."""

    capability: int  # 90 for Hopper
    multiprocessors: int
    shared_bytes: int  # the most that one program may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_hopper_features(self) -> bool:
        """Dependent launch and the bulk copy engine (TMA)."""
        return self.capability >= 90


@cache
def _describe(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(0, 1, 0)
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(capability, found.multi_processor_count, shared_bytes)


def card(tensor: torch.Tensor) -> Card:
    """The card that holds `tensor`."""
    return _describe(tensor.device)


def missing_tools() -> str | None:
    """Say what Triton lacks on this machine, if anything, and how to get it."""
    if triton is None:
        return "Triton is not installed. Run `pip install triton` (Linux only)."
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler. Install gcc, or name one in CC."
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists():
        return "Triton needs Python's headers. Install python3-dev (or python3-devel)."
    return None


def jit(*unspecialized: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, naming the integers whose values must not cause new compilations."""
    if triton is None:
        return lambda function: function
    return triton.jit(do_not_specialize=unspecialized)


def gluon_jit(*unspecialized: str) -> Callable[[Callable[..., Any]], Any]:
    """The same for Gluon, where the kernel sets its own layouts and pipeline."""
    if gluon is None:
        return lambda function: function
    return gluon.jit(do_not_specialize=unspecialized)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


# With programmatic dependent launch (PDL), a kernel starts once the one ahead lets it, and must
# wait before it reads that one's results or writes anything. Short kernels let the next start at
# once, so the GEMM behind a run of them streams its first weights while they work.
@jit()
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@jit()
def wait_for_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@jit()
def prefetch(rows: tl.tensor, lines: tl.tensor, size: tl.tensor) -> None:
    """Start to pull `size` bytes at each of `rows [n, 1]` into L2. `lines [1, m]` counts from 0."""
    for start in range(0, size, lines.shape[1] * 64):
        at = rows.to(tl.int64) + tl.minimum(start + lines * 64, size - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; //$0", "=r,l", [at], tl.int32, False, 1)


def launch(
    kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **options: Any
) -> None:
    """Run `kernel`. One with a `PDL` parameter may start before the kernel ahead of it ends."""
    if triton is None:
        raise RuntimeError("tokenjet's CUDA kernels need Triton. Run `pip install triton`.")
    if "PDL" in kernel.arg_names:
        options["PDL"] = options["launch_pdl"] = card(first).has_hopper_features
    ahead = _compiled_ahead.get()
    if not isinstance(kernel, triton.JITFunction):  # the interpreter's
        kernel.run(first, *args, grid=grid, warmup=ahead is not None, **options)
        return
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    if ahead is None and first.is_cuda and first.get_device() != device:
        with torch.cuda.device(first.device):
            launch(kernel, grid, first, *args, **options)
        return
    # `kernel[grid]` does the same, among checks and hooks that take half as long again.
    bind = kernel.device_caches[device][-1]
    bound, specialization, rest = bind(first, *args, **options)
    key = kernel.fn, device, *specialization, *rest.items()
    if (compiled := _compiled.get(key)) is None:
        kernel.compile = _compile
        compiled = _compiled[key] = kernel.run(first, *args, grid=grid, warmup=True, **options)
    if ahead is not None:
        ahead.append(compiled)
        return
    if hasattr(compiled, "future"):  # another thread is compiling it
        compiled = compiled.result()
    run, stream = compiled.run, driver.get_current_stream(device)  # the first `run` loads it
    x, y, z = (*grid, 1, 1)[:3]
    hooks = None, None, None
    run(x, y, z, stream, compiled.function, compiled.packed_metadata, *hooks, *bound.values())


class _HandOverError(Exception):
    """Ends a compilation that a worker is to make."""


def _compile(source: Any, options: dict[str, Any], **rest: Any) -> Any:
    """`triton.compile`. What is not in the cache goes to a worker, once those are ready."""
    # Triton writes a check for each integer sum and product, only to drop it unless it debugs.
    rest["options"] = options | {"sanitize_overflow": options["debug"]}
    if (compilers := _compilers.get()) is not None:
        with suppress(_HandOverError):
            return _compile_in_turn(source, rest, compilers)
        compilers.run(_fill_cache, source, rest)
    return _compile_in_turn(source, rest, None)  # a hit in the cache, if a worker has done its job


def _compile_in_turn(source: Any, settings: dict[str, Any], compilers: Compilers | None) -> Any:
    """Threads take turns in the front end, which runs only for what is not in the cache.

    If they shared the GIL, the largest kernel would be the last to leave it for the back end.
    """

    def in_turn(*args: Any) -> Any:
        with _front_end:
            if compilers is not None and compilers.are_ready():
                raise _HandOverError
            return source.make_ir(*args)

    hooked = copy(source)
    hooked.make_ir = in_turn
    return triton.compile(hooked, **settings)


def _fill_cache(source: Any, settings: dict[str, Any]) -> None:
    triton.knobs.compilation.store_binary_only = True
    triton.compile(source, **settings)


def _finished(kernels: set[Any], ignore_errors: bool) -> Iterator[Any]:
    """Each kernel as soon as it is compiled."""
    pending = {kernel.future: kernel for kernel in kernels if hasattr(kernel, "future")}
    yield from kernels.difference(pending.values())
    results = (pending[future].result(ignore_errors) for future in as_completed(pending))
    yield from (kernel for kernel in results if kernel is not None)


def _load(kernels: Iterable[Any], ignore_errors: bool) -> None:
    """Build the kernels' C launchers as they arrive, and then load the kernels one by one.

    Triton gives all launchers one module name, and Python reuses that module when it loads one
    again. So threads that load kernels at once can each get the other's launcher.
    """
    build, builds, arrived = triton.runtime.driver.active.launcher_cls, {}, []
    with ThreadPoolExecutor(count_threads()) as pool:  # the compiler's threads mostly wait
        for kernel in kernels:
            arrived.append(kernel)
            # A launcher is the same whatever its pointers and descriptors point to.
            types = re.sub(r"(?<=\*)\w+|<.*?>", "", str([*kernel.src.signature.values()]))
            if types not in builds:
                builds[types] = pool.submit(build, kernel.src, kernel.metadata)
    for built in builds.values():
        built.result()
    for kernel in arrived:
        try:
            kernel[1, 1, 1]  # loads it, and launches nothing
        except triton.OutOfResources:
            if not ignore_errors:
                raise


@contextmanager
def compiling(*, ignore_errors: bool = False) -> Iterator[None]:
    """Compile, on all cores, the kernels launched inside. None runs, so results are garbage."""
    ahead: list[Any] = []
    token, switch_seconds = _compiled_ahead.set(ahead), sys.getswitchinterval()
    try:
        # Threads that load or compile want the GIL often and briefly, and would wait 5 ms for it.
        sys.setswitchinterval(5e-4)
        knobs, compilers = triton.knobs.compilation, find_compilers()
        pool = ThreadPoolExecutor(count_threads(), initializer=lambda: _compilers.set(compilers))
        in_pool = triton.AsyncCompileMode(pool, ignore_errors=True)
        with knobs.scope(), closing(compilers), pool, in_pool:
            # Printing each stage's IR holds the GIL. The knob's setter would also call `setenv`,
            # which is not safe while threads load the weights.
            vars(knobs)["store_binary_only"] = True
            yield
            _load(_finished(set(ahead), ignore_errors), ignore_errors)
    finally:
        sys.setswitchinterval(switch_seconds)
        _compiled_ahead.reset(token)
        _compiled.clear()  # of its futures, so that what failed is tried again


@contextmanager
def preparing() -> Iterator[None]:
    """Meanwhile, have Triton hash its library and build its driver, as any first launch must."""
    with ThreadPoolExecutor(2) as pool:  # what fails here fails again at that launch
        pool.submit(triton.runtime.cache.triton_key)
        pool.submit(lambda: triton.runtime.driver.active)
        yield
