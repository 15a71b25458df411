"""Puts released configs through `doctor`, with the tensors that `transformers` saves for each.

The checkpoints are sparse files with a header and no values, so a model of any size takes no disk. Needs
torch and transformers 5.27.1. Configs of quantised releases are checked as their bf16 originals.
"""

import argparse
import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from fixtures.oracle import model_class
from transformers.core_model_loading import revert_weight_conversion

BF16_BYTES = 2


def shapes_of(config: dict[str, Any]) -> dict[str, list[int]]:
    # Kimi K2 is DeepSeek-V3 under another name, which `transformers` knows only inside Kimi K2.5.
    model_type = "deepseek_v3" if config["model_type"] == "kimi_k2" else config["model_type"]
    loaded = transformers.AutoConfig.for_model(**config | {"model_type": model_type})
    with torch.device("meta"):
        model = model_class(loaded).from_config(loaded)
    tensors = revert_weight_conversion(model, model.state_dict())
    # In Kimi K2.5, `transformers` saves the decoder's layers as `blocks`, which the release does not.
    return {
        name.replace(".model.blocks.", ".model.layers."): list(tensor.shape)
        for name, tensor in tensors.items()
    }


def write_hollow(path: Path, shapes: dict[str, list[int]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + BF16_BYTES * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def weights_check(binary: Path, config_file: Path) -> dict[str, str]:
    config = json.loads(config_file.read_text())
    for section in [config, config.get("text_config", {})]:
        section.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        write_hollow(Path(folder) / "model.safetensors", shapes_of(json.loads(json.dumps(config))))
        # With `--quantize`, the logits are not computed.
        command = [str(binary), "doctor", "--json", "--model", folder, "--quantize", "q8_0"]
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
    checks: list[dict[str, str]] = json.loads(ran.stdout)["checks"]
    return next(check for check in checks if check["name"] == "weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="ibb-local")
    parser.add_argument("folders", type=Path, nargs="+", help="each with a config.json")
    arguments = parser.parse_args()
    statuses = set()
    for folder in arguments.folders:
        check = weights_check(arguments.binary, folder / "config.json")
        print(f"{check['status']:6} {folder.name}: {check['detail']}", flush=True)
        statuses.add(check["status"])
    sys.exit(0 if statuses == {"ok"} else 1)


if __name__ == "__main__":
    main()
