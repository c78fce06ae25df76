"""One file a way to guess the next tokens. A guess changes the speed, and never the answer."""

from contextlib import ExitStack

from tokenjet.checkpoint import Loader
from tokenjet.drafters.base import Drafter, Sizes
from tokenjet.drafters.draft_model import DraftModel
from tokenjet.drafters.eagle3 import Eagle3
from tokenjet.drafters.mtp import Mtp, find_head
from tokenjet.drafters.ngram import Ngram
from tokenjet.source.drafts import DraftSource

__all__ = ["Drafter", "Sizes", "find_head", "load_drafter"]


def load_drafter(source: DraftSource, target: Loader, sizes: Sizes, loading: ExitStack) -> Drafter:
    """Its weights have arrived once `loading` has closed. Every rank holds all of them."""
    if source.model is None:
        return Ngram(source.config, sizes, target.device)
    loader = loading.enter_context(Loader(source.model, target.dtype, target.device))
    if source.config.method == "mtp":
        return Mtp(loader, sizes)
    if source.head is None:
        return DraftModel(loader, target.spec, sizes)
    return Eagle3(loader, source.head, target.spec, sizes)
