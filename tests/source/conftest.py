"""Writing a small config and opening it."""

import json

import pytest

from tokenjet.source import open_model


@pytest.fixture
def open_config(tmp_path):
    """Takes config.json's fields, and other files as {name: JSON value}."""

    def write_and_open(files=None, **fields):
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = {"model_type": "llama", "num_hidden_layers": 4, **sizes, **fields}
        for name, value in {"config.json": config, **(files or {})}.items():
            (tmp_path / name).write_text(json.dumps(value))
        return open_model(tmp_path)

    return write_and_open
