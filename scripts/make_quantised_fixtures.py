"""Writes tests/fixtures/quantised: checkpoints from the makers' own tools, with the logits that
`transformers` computes from the values that the same tools dequantise them to.

`safetensors` needs llmcompressor 0.15, nvidia-modelopt 0.49, peft, and autoawq 0.2.9 and auto-gptq 0.7.1
without their dependencies. `gguf` needs the environment of make_fixtures.py with USE_HUB_KERNELS=0,
llama.cpp's programs on the PATH, and its source in --llama-cpp. With --model, a released Llama is quantised
in place of the tiny one.
"""

import argparse
import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from fixtures import llama_cpp, makers
from fixtures.configs import COMMON
from fixtures.oracle import FIXTURES, load_oracle, write_expected
from gpu_check.checkpoints import randomise
from safetensors.torch import save_file

SIZES = COMMON | {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 2, "tie_word_embeddings": True}
# These get a LoRA too.
ADAPTED = ["gptq4", "gguf-llama"]
ADAPTED_MODULES = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def write_base(config: Any, released: str | None, folder: Path) -> Path:
    if released:
        makers.load(Path(released)).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(released).save_pretrained(folder)
        return folder
    torch.manual_seed(7)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.bfloat16().save_pretrained(folder)
    llama_cpp.add_tokenizer(folder)
    return folder


def write_logits(model: Any, folder: Path) -> None:
    in_bf16 = copy.deepcopy(model)
    for parameter in in_bf16.parameters():
        parameter.data = parameter.data.bfloat16()
    tokens = torch.randint(256, (200,)).tolist()
    write_expected(model.eval(), tokens, folder.with_suffix(".expected"), in_bf16.eval())


def finish(model: Any, folder: Path) -> None:
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_logits(model, folder)
    if folder.name in ADAPTED:
        adapter = fresh(folder.with_name(f"{folder.name}+lora"))
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=ADAPTED_MODULES))
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor.add_(torch.randn_like(tensor) * 0.1)
        model.peft_config["default"].base_model_name_or_path = folder.name
        model.save_pretrained(adapter, save_embedding_layers=False)
        (adapter / "README.md").unlink()
        write_logits(model, adapter)


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(7)
    return folder


def make_safetensors(arguments: argparse.Namespace, scratch: Path) -> None:
    dense = transformers.LlamaConfig(**SIZES | {"intermediate_size": 96})
    groups = [(write_base(dense, arguments.model, scratch / "dense"), makers.DENSE)]
    if not arguments.model:
        experts = {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
        }
        mixture = transformers.Qwen3MoeConfig(**SIZES | experts | {"num_hidden_layers": 1})
        groups.append((write_base(mixture, None, scratch / "mixture"), makers.WITH_EXPERTS))
    for source, formats in groups:
        for name, make in formats.items():
            if arguments.only and name not in arguments.only:
                continue
            values = make(source, fresh(arguments.out / name))
            plain = fresh(scratch / "dequantised")
            plain.mkdir()
            shutil.copy(source / "config.json", plain)
            save_file(
                {key: tensor.float().contiguous() for key, tensor in values.items()},
                plain / "model.safetensors",
            )
            finish(load_oracle(plain, "eager"), arguments.out / name)


def make_gguf(arguments: argparse.Namespace, scratch: Path) -> None:
    def is_wanted(name: str) -> bool:
        return not arguments.only or name in arguments.only

    if is_wanted("gguf-mixed"):
        config = transformers.LlamaConfig(**SIZES | {"hidden_size": 256, "intermediate_size": 32})
        source = write_base(config, arguments.model, scratch / "wide")
        whole, file = scratch / "mixed.gguf", scratch / "mixed-Q4_K_M.gguf"
        llama_cpp.convert(arguments.llama_cpp, source, whole, "bf16", is_tiny=not arguments.model)
        llama_cpp.quantise(whole, file, "Q4_K_M", {} if arguments.model else llama_cpp.MIXED_TYPES)
        llama_cpp.split(file, fresh(arguments.out / "gguf-mixed"))
        finish(llama_cpp.dequantised_model(file, source), arguments.out / "gguf-mixed")
    for name in [] if arguments.model else llama_cpp.FAMILIES:
        if is_wanted(f"gguf-{name}"):
            folder = fresh(arguments.out / f"gguf-{name}")
            llama_cpp.write_family(name, scratch / name)
            llama_cpp.convert(arguments.llama_cpp, scratch / name, folder / f"{name}-Q8_0.gguf", "q8_0")
            finish(load_oracle(scratch / name, "eager"), folder)


def main() -> None:
    parts = {"safetensors": make_safetensors, "gguf": make_gguf}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--llama-cpp", type=Path, help="a copy of llama.cpp's source")
    parser.add_argument("--model", help="a hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", help="the names of the fixtures to write")
    parser.add_argument("--out", type=Path, default=FIXTURES / "quantised")
    arguments = parser.parse_args()
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](arguments, Path(scratch))


if __name__ == "__main__":
    main()
