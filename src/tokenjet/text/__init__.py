"""Text on its way to the model and back. Nothing here imports torch.

A plain prompt:

    tokenizer = Tokenizer(source.folder)
    prompt_token_ids = tokenizer.encode(prompt)
    detokenizer = Detokenizer(tokenizer, params, prompt_token_ids)  # one for each output
    text += detokenizer.add(new_token_ids, finish_reason)  # on each step
    if detokenizer.stop_string is not None: ...  # abort, and keep detokenizer.num_tokens
"""

from tokenjet.text.detokenizer import Detokenizer
from tokenjet.text.template import ChatTemplate
from tokenjet.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Detokenizer", "Tokenizer"]
