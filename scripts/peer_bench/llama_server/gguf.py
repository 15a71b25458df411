"""Reads the header of a GGUF file."""

import math
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import Refusal

CONVERT = "convert the model with llama.cpp's convert_hf_to_gguf.py --outtype bf16"

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = {0: "f32", 1: "f16", 30: "bf16"}


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: dict[str, Any]
    weights_by_format: Counter[str]


def read(path: Path) -> Gguf:
    try:
        with path.open("rb") as file:
            return _Reader(file, path.stat().st_size).header(path)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}; {CONVERT}") from None
    except (ValueError, KeyError, RecursionError):
        raise Refusal(f"{path} is not a GGUF file of version 2 or 3, or is cut short; {CONVERT}") from None


def check_bf16(gguf: Gguf) -> None:
    weights = gguf.weights_by_format
    # The converter keeps norms and biases in f32.
    if set(weights) - {"bf16", "f32"} or weights["bf16"] <= weights["f32"]:
        found = ", ".join(f"{count:,} {name}" for name, count in weights.most_common()) or "no"
        remedy = f"give the same file as --model, or {CONVERT}"
        raise Refusal(f"{gguf.path} has {found} weights, but our engine would have bf16; {remedy}")


@dataclass
class _Reader:
    file: BinaryIO
    bytes_left: int

    def header(self, path: Path) -> Gguf:
        if self._take(4) != b"GGUF" or self._scalar("I") not in (2, 3):
            raise ValueError
        tensor_count, key_count = self._scalar("Q"), self._scalar("Q")
        metadata = {self._string(): self._value(self._scalar("I")) for _ in range(key_count)}
        weights: Counter[str] = Counter()
        for _ in range(tensor_count):
            _name = self._string()
            shape = [self._scalar("Q") for _ in range(self._scalar("I"))]
            number_format, _offset = self._scalar("I"), self._scalar("Q")
            weights[_NUMBER_FORMATS.get(number_format, "quantised")] += math.prod(shape)
        return Gguf(path, metadata, weights)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            item_kind, count = self._scalar("I"), self._scalar("Q")
            return [self._value(item_kind) for _ in range(count)]
        return self._string() if kind == _STRING else self._scalar(_SCALARS[kind])

    def _string(self) -> str:
        return self._take(self._scalar("Q")).decode(errors="replace")

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, count: int) -> bytes:
        if count > self.bytes_left:
            raise ValueError
        self.bytes_left -= count
        return self.file.read(count)
