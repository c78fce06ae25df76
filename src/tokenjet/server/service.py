"""What a server starts, watches and closes: one engine here, or replicas in `cluster`."""

import asyncio
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Protocol

from tokenjet.core.errors import EngineError, RequestError, SettingError
from tokenjet.core.settings import EngineSettings
from tokenjet.engine.process import ProcessClient
from tokenjet.server.adapters import LoadBody
from tokenjet.server.api import Api
from tokenjet.server.gate import Gate
from tokenjet.server.inputs import ModelText
from tokenjet.server.settings import ServerSettings


class Service(Protocol):
    """It is made on the event loop. `failure` gets a result once it can answer no more."""

    failure: Future[EngineError]

    async def start(self) -> Gate: ...

    async def close(self) -> None: ...


class LocalEngine:
    def __init__(self, engine_settings: EngineSettings, settings: ServerSettings) -> None:
        if settings.lora_modules and not engine_settings.enable_lora:
            raise SettingError("--lora-modules needs --enable-lora. Add it.", "lora_modules")
        self._engine_settings, self._settings = engine_settings, settings
        self._engine = ProcessClient(engine_settings, settings.step_timeout)
        self._held = ExitStack()
        self.failure = self._engine.failure

    async def start(self) -> Api:
        settings, engine = self._settings, self._engine
        options = settings.chat_options
        text = await asyncio.to_thread(ModelText.load, self._engine_settings, *options)
        limits = await engine.ready()
        api = Api(settings, self._engine_settings, engine, limits, text)
        self._held.callback(api.threads.close)
        for name, path in settings.adapters.items():
            try:
                await api.load_adapter(LoadBody(name, path))
            except RequestError as error:
                raise SettingError(f"--lora-modules {name}: {error}", "lora_modules") from None
        return api

    async def close(self) -> None:
        self._held.close()
        await self._engine.close()
