"""From a folder or a hub id to local files, the model's shape and its generation defaults."""

from tokenjet.source.fields import Fields, read_fields, read_text
from tokenjet.source.model import ModelSource, open_model

__all__ = ["Fields", "ModelSource", "open_model", "read_fields", "read_text"]
