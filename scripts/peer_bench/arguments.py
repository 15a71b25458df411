"""The command line."""

import argparse
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from .errors import Refusal
from .libraries import arrangements as libraries
from .llama_server import arrangements as llama_server
from .ours import CHECKOUT

RECORDING_DEFAULTS = {"--limit": "6", "--max-tokens": "256", "--judge-reasoning-tokens": "256"}

# The flag that names each peer, and the summaries of its arrangements.
_ARRANGEMENTS = {
    "--vllm": {name: arrangement.summary for name, arrangement in libraries.VLLM.items()},
    "--openvino": {name: arrangement.summary for name, arrangement in libraries.OPENVINO.items()},
    "--server": {name: arrangement.summary for name, arrangement in llama_server.ARRANGEMENTS.items()},
}


@dataclass(frozen=True)
class Settings:
    model: str
    json: bool
    binary: Path | None
    threads: int
    vllm: Path | None
    openvino: Path | None
    server: Path | None
    gguf: Path | None
    work: Path
    cases: Path | None
    reference: Path | None
    limit: int | None
    max_tokens: int | None
    judge_reasoning_tokens: int | None
    recording: Path | None
    arrangements: list[str]
    rounds: int
    reference_order: bool
    step_tokens: int | None
    server_flags: list[str]


def parse(arguments: list[str]) -> Settings:
    settings = Settings(**vars(_parser().parse_args(arguments)))
    _check_recording(settings)
    _check_peers(settings)
    return settings


def _check_recording(settings: Settings) -> None:
    recording = settings.recording
    if settings.cases and not settings.cases.exists():
        raise Refusal(f"--cases {settings.cases} does not exist; give a folder of cases")
    if not settings.cases and not (recording and recording.exists()):
        raise Refusal("there are no requests to replay; give --cases, or a --recording that exists")
    if settings.reference and not settings.reference.is_dir():
        raise Refusal(f"--reference {settings.reference} is not a folder; give the one with tools.json")
    if recording and not recording.exists() and not _is_writable_folder(recording.parent):
        raise Refusal(f"--recording {recording} cannot be written; choose a writable folder that exists")


def _check_peers(settings: Settings) -> None:
    """Refuses what was meant for a peer that is not named."""
    peers = {"--vllm": settings.vllm, "--openvino": settings.openvino, "--server": settings.server}
    needs: list[tuple[str, object, str, object]] = [
        ("--server", settings.server, "--gguf", settings.gguf),
        ("--gguf", settings.gguf, "--server", settings.server),
        ("--server-flags", settings.server_flags, "--server", settings.server),
        ("--step-tokens", settings.step_tokens, "--vllm or --openvino", settings.vllm or settings.openvino),
    ]
    for flag, names in _ARRANGEMENTS.items():
        needs += [
            (f"--arrangements {name}", name in settings.arrangements, flag, peers[flag]) for name in names
        ]
    for flag, is_given, other, has_other in needs:
        if is_given and not has_other:
            raise Refusal(f"{flag} needs {other}; give both or neither")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="peer-bench",
        description="Record the requests of a short run, then replay them in turn\n"
        "through ibb-local's engine and through each peer that is named.",
        epilog="\n\n".join(
            f"arrangements for {flag}:" + "".join(f"\n  {name:22}{text}" for name, text in summaries.items())
            for flag, summaries in _ARRANGEMENTS.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--model", required=True, help="a hub id, a folder, or the file of --gguf")
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "--binary",
        type=_program,
        metavar="PATH",
        help="ibb-local, with examples/replay-requests beside it (default: build both with cargo)",
    )
    add("--threads", type=_positive, default=_cores(), metavar="N", help="for each side (default: all cores)")

    add = parser.add_argument_group("peers").add_argument
    add("--vllm", type=_environment, metavar="ENV", help="a Python environment with vLLM's CPU backend")
    add("--openvino", type=_environment, metavar="ENV", help="one with openvino-genai and optimum-intel")
    add("--server", type=_program, metavar="PATH", help="a llama-server built for this CPU")
    add("--gguf", type=Path, metavar="FILE", help="for llama-server: --model itself, or it in bf16")
    add(
        "--work",
        type=Path,
        default=CHECKOUT / "target/peer-bench",
        metavar="DIR",
        help="keeps converted models and compiled code for later runs (default: target/peer-bench)",
    )

    add = parser.add_argument_group("recording").add_argument
    add("--cases", type=Path, metavar="DIR", help="the cases to choose from")
    add("--reference", type=Path, metavar="DIR", help="the folder with tools.json and prompts/")
    for flag, meaning in (
        ("--limit", "the number of cases"),
        ("--max-tokens", "the most tokens in a candidate's reply"),
        ("--judge-reasoning-tokens", "close the judge's reasoning after N tokens"),
    ):
        add(flag, type=_positive, metavar="N", help=f"{meaning} (default: {RECORDING_DEFAULTS[flag]})")
    add(
        "--recording",
        type=Path,
        metavar="FILE",
        help="replay this recording, which needs none of the flags above, or write it if it is missing",
    )

    add = parser.add_argument_group("replay").add_argument
    add(
        "--arrangements",
        type=_arrangements,
        default=[],
        metavar="NAME,...",
        help="the ways to run the peers, of which the fastest counts "
        "(default: for each peer, those that suit this CPU)",
    )
    add("--rounds", type=_positive, default=1, metavar="N", help="measure everything N times (default: 1)")
    add(
        "--no-reference-order",
        dest="reference_order",
        action="store_false",
        help="skip llama-server's replay in the reference harness's order",
    )
    add(
        "--step-tokens",
        type=_positive,
        metavar="N",
        help="the most tokens in a step of vLLM (default: 1024) and of OpenVINO (default: 512)",
    )
    add(
        "--server-flags",
        type=shlex.split,
        default=[],
        metavar="FLAGS",
        help="override llama-server's tuning, as in --server-flags='--ubatch-size 256'",
    )
    return parser


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _program(text: str) -> Path:
    found = shutil.which(os.path.abspath(text)) or shutil.which(text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text} is not an executable file; give the built program's path")
    return Path(found).absolute()


def _environment(text: str) -> Path:
    if not shutil.which(os.path.abspath(os.path.join(text, "bin/python"))):
        raise argparse.ArgumentTypeError(f"{text} has no bin/python; give a virtual environment's folder")
    return Path(text).absolute()


def _arrangements(text: str) -> list[str]:
    known = [name for names in _ARRANGEMENTS.values() for name in names]
    for name in text.split(","):
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(known)}")
    return text.split(",")
