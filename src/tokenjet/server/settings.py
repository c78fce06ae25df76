"""What a user may set about the server, beside the engine's settings."""

import re
from dataclasses import dataclass, field

from tokenjet.core.checks import FieldChecks
from tokenjet.core.errors import SettingError

_WEEK_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSettings:
    """Each field is the flag of `tokenjet serve` with the same name."""

    host: str
    port: int
    api_key: str | None = field(repr=False)
    served_model_name: tuple[str, ...]  # empty: the model as the user named it
    chat_template: str | None
    tool_call_parser: str | None
    reasoning_parser: str | None
    metrics_prefix: str
    max_queued_requests: int
    step_timeout: float
    shutdown_timeout: float

    def __post_init__(self) -> None:
        check = FieldChecks(self, _flag_error)
        check.text("host")
        check.integer("port", 0, 65535)
        check.integer("max_queued_requests", 0)
        check.number("step_timeout", 0, _WEEK_SECONDS, above=True)
        check.number("shutdown_timeout", 0, _WEEK_SECONDS)
        if not all(self.served_model_name):
            check.refuse("served_model_name", "a name")
        if not re.fullmatch(r"([a-zA-Z_:][a-zA-Z0-9_:]*)?", self.metrics_prefix):
            check.refuse("metrics_prefix", "letters, digits, _ and :, as in vllm:")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise SettingError(
                "The API key is empty, or has a space or a character outside ASCII. Correct "
                "--api-key or TOKENJET_API_KEY, or leave both out to serve without a key."
            )


def _flag_error(message: str, name: str) -> SettingError:
    return SettingError(message.replace(name, "--" + name.replace("_", "-"), 1))
