"""llama-server behind the interface of a peer."""

from pathlib import Path

from .. import checkpoint, instructions
from ..arguments import Settings
from ..errors import say
from ..peer import REFERENCE_ORDER, PeerRun, choose
from ..workload import Workload
from . import gguf
from .arrangements import ARRANGEMENTS, DEFAULT_ARRANGEMENTS, reference_order
from .same_model import check_same_model
from .server import ENVIRONMENT, Server


class LlamaServer:
    def __init__(self, server: Server, settings: Settings) -> None:
        self._server = server
        self._model = settings.model
        self._weights = gguf.read(server.gguf)
        self._is_our_file = Path(settings.model).is_file() and server.gguf.samefile(settings.model)
        self._tuned = choose(settings.arrangements, ARRANGEMENTS, DEFAULT_ARRANGEMENTS)
        self._timings: list[tuple[float, tuple[str, ...]]] = []
        self.arrangements = [*self._tuned, REFERENCE_ORDER] if settings.reference_order else self._tuned

    def check(self) -> dict[str, object]:
        if not self._is_our_file:
            gguf.check_bf16(self._weights)
        if folder := checkpoint.locate(self._model):
            check_same_model(self._weights, folder)
        version = self._server.version()
        for flags in {ARRANGEMENTS[name].flags for name in self._tuned}:
            system_info = self._server.check(flags)
        if not instructions.of_this_cpu():
            say("Warning: this CPU's vector instructions are unknown, so the server's build is not checked.")
        return {
            "server_version": version,
            "server_system_info": system_info,
            "server_flags": self._server.user_flags,
            "server_environment": ENVIRONMENT,
        }

    def prepare(self, model: Path | None) -> None:
        # Recording downloads a model that was not in the cache when the server was checked.
        if model:
            check_same_model(self._weights, model)
        elif not self._is_our_file:
            say(f"Warning: {self._model} is not cached, so {self._server.gguf} is not checked against it.")

    def measure(self, arrangement: str, workload: Workload) -> PeerRun:
        if arrangement == REFERENCE_ORDER:
            _seconds, fastest_flags = min(self._timings)
            chosen = reference_order(fastest_flags)
        else:
            chosen = ARRANGEMENTS[arrangement]
        cost = chosen.measure(self._server, workload)
        self._timings.append((cost.seconds, chosen.flags))
        return PeerRun(
            "llama-server", arrangement, cost, {"slots": chosen.slots(workload), "flags": chosen.flags}
        )
