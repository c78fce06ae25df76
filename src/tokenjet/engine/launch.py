"""From a user's settings to a step loop with its model loaded."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module

from tokenjet.core.compilers import Compilers, compilers_ahead
from tokenjet.core.log import log_to_stderr
from tokenjet.core.settings import EngineSettings
from tokenjet.engine.core import EngineCore, Runner
from tokenjet.source import ModelSource, source_of
from tokenjet.text import GrammarCompiler, Tokenizer


def launch(
    settings: EngineSettings, on_failure: Callable[[str], None] | None = None
) -> tuple[EngineCore, ModelSource, Tokenizer | None]:
    """Loads the model in this process. What can fail quickly comes before the weights.

    `on_failure` hears at once, on another thread, if a rank fails, though no step may be running.
    """
    if settings.tensor_parallel_size > 1:
        from tokenjet.engine.ranks.worker import serve_if_worker

        serve_if_worker(settings)
    source = source_of(settings)
    tokenizer = None if settings.skip_tokenizer_init else Tokenizer(source.tokenizer_folder)
    log_to_stderr()
    if settings.tensor_parallel_size == 1:
        runner = make_runner(source, settings)
    else:
        from tokenjet.engine.ranks.leader import Leader

        runner = Leader(source, settings, on_failure)
    ends = eos_token_ids(source, tokenizer)
    grammars = GrammarCompiler(tokenizer, runner.limits.vocab_size, ends) if tokenizer else None
    pooling = source.spec.pooling  # a mean needs the hidden states that a hit would skip
    caching = settings.enable_prefix_caching and not (pooling and pooling.needs_all_tokens)
    return EngineCore(runner, caching, grammars), source, tokenizer


def make_runner(source: ModelSource, settings: EngineSettings) -> Runner:
    with nullcontext() if "tokenjet.runner" in sys.modules else _first_start(settings):
        from tokenjet import runner

        return runner.start_runner(source, settings)


@contextmanager
def _first_start(settings: EngineSettings) -> Iterator[None]:
    """Imports PyTorch and Triton while CUDA's driver starts, and hides them from the collector.

    It would walk their objects several times during the start, and find no garbage.
    """
    collecting = gc.isenabled()
    with compilers_ahead("tokenjet.runner") as compilers:
        gc.disable()
        try:
            with ThreadPoolExecutor(1) as beside:
                if settings.device != "cpu":  # if this fails, PyTorch will find out why
                    beside.submit(_wake_gpu, compilers)
                import_module("tokenjet.runner")
            gc.freeze()
        finally:
            if collecting:
                gc.enable()
        try:
            yield
        finally:
            gc.unfreeze()


def _wake_gpu(compilers: Compilers) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    compilers.start()  # at the first kernel that the cache lacks, they would come seconds late
    driver.cuInit(0)


def eos_token_ids(source: ModelSource, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """The configs' EOS tokens and the tokenizer's, which fine-tunes often fail to keep alike."""
    ends = source.eos_token_ids
    own = tokenizer.eos_token_id if tokenizer else None
    return ends if own is None or own in ends or own >= source.spec.vocab_size else (*ends, own)
