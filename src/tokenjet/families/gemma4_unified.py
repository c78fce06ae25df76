"""Gemma 4 without towers: for text, a dense Gemma 4 that has no embeddings for each layer."""

from tokenjet.families import gemma4
from tokenjet.families.standard import Family

DEFAULTS = gemma4.DEFAULTS | dict(
    max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0
)
FAMILY = Family(
    {"gemma4_unified_text": "Gemma4Unified"},
    DEFAULTS,
    gemma4.read,
    {"gemma4_unified": "Gemma4Unified"},
)
