"""Attention over the paged cache: one op for sequences that add a token, and one for prompts.

Both read queries from `qkv`, and keys and values from the cache, as `rope_cache` left them. A
sequence's blocks are its row of `tables`. Logits are multiplied by `scale`. A `window` above 0
limits a query to that many keys, its own included. `sinks [heads]` are logits that join the
softmax's denominator only. `k_scale` and `v_scale` are an FP8 cache's. With `out_scale`, `out` is
FP8.

A step's attention kernels read the same inputs and write different tokens, so they overlap. Those
for prompts and for a shared prefix let the next kernel start only once the inputs are there. One
that is told it runs `beside` them does not wait, but for a single program that waits as it ends.
"""
