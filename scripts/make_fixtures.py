"""Writes tests/fixtures: what `transformers` computes, for our decoder and templates to match.

Needs torch, accelerate, peft and transformers (the committed files are from 5.27.1). `real` downloads
three models and takes about 16 GB of memory.
"""

import argparse
import hashlib
import json
import random
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import peft
import torch
import transformers
from fixtures import layouts
from fixtures.configs import TINY_VOCABULARY, tiny_configs
from fixtures.oracle import DECODED, FIXTURES, load_in_bf16, load_oracle, model_class, write_expected
from gpu_check.checkpoints import randomise
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REAL_MODELS = [
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
# The adapters, keyed by the tiny model that each is for.
ADAPTERS: dict[str, dict[str, Any]] = {
    "qwen2": {
        "target_modules": ["q_proj", "down_proj", "embed_tokens"],
        "modules_to_save": ["model.norm"],
        "rank_pattern": {"down_proj": 2},
        "alpha_pattern": {"1.self_attn.q_proj": 1},
    },
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj", "lm_head"], "use_rslora": True},
}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def make_tiny(only: list[str]) -> None:
    for name, config in tiny_configs().items():
        if only and name not in only:
            continue
        torch.manual_seed(7)
        folder = FIXTURES / "tiny" / name
        model = model_class(config).from_config(config)
        randomise(model)
        model.bfloat16().save_pretrained(folder, max_shard_size="100KB" if name == "llama" else "1GB")
        tokens = torch.randint(TINY_VOCABULARY, (330,)).tolist()
        layouts.rewrite(folder, layouts.BEFORE.get(name, []))
        write_expected(
            load_oracle(folder, "eager"), tokens, folder.with_suffix(".expected"), load_in_bf16(folder)
        )
        layouts.rewrite(folder, layouts.AFTER.get(name, []))


def make_adapters() -> None:
    """The expected logits are PEFT's, with the adapter beside the weights and not merged."""
    for name, settings in ADAPTERS.items():
        torch.manual_seed(7)
        base, folder = FIXTURES / "tiny" / name, FIXTURES / "adapters" / name
        model = peft.get_peft_model(
            load_oracle(base, "eager"), peft.LoraConfig(r=4, lora_alpha=6, **settings)
        )
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor.add_(torch.randn_like(tensor) * 0.1)
        model.peft_config["default"].base_model_name_or_path = name
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        write_expected(
            model.eval(), torch.randint(TINY_VOCABULARY, (330,)).tolist(), folder.with_suffix(".expected")
        )


def make_tokenizer() -> None:
    """One token a byte. A few tokens are whole calls, so that a random model uses tools."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    calls = [f'<tool_call>{{"name":"tool_{n}","arguments":{{}}}}</tool_call>' for n in range(6)]
    tokenizer.add_tokens(["<think>", "</think>", *calls])
    tokenizer.save(str(FIXTURES / "chat" / "tokenizer.json"), pretty=False)
    write_json(FIXTURES / "chat" / "tokenizer_config.json", {"eos_token": "<|end|>"})


def statement() -> str:
    """A long invented bank statement, with a question that needs its first line."""
    rng = random.Random(3)
    payees = ["the grocer", "बिजली बिल", "a taxi", "school fees", "the chemist", "rent"]
    lines = ["The account's reference is KN-4471-PQ."]
    for _ in range(400):
        day = date(2026, rng.randint(1, 12), rng.randint(1, 28))
        lines.append(f"On {day}, ₹{rng.randint(20, 90000):,} was paid for {rng.choice(payees)}.")
    return "\n".join(lines)


def make_real() -> None:
    for name in REAL_MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ending = tokenizer.encode("\nThe account's reference is KN-4471-PQ.", add_special_tokens=False)
        tokens = tokenizer.encode(statement())[: 3000 + DECODED - 1 - len(ending)] + ending
        path = FIXTURES / "real" / f"{name.split('/')[1]}.expected"
        write_expected(load_oracle(name, "sdpa"), tokens, path)


def make_chat() -> None:
    """Digests of each request's tokens; the text itself would copy the models' templates."""
    source = json.loads((FIXTURES / "chat" / "conversations.json").read_text())
    clock = Mock(now=lambda: date.fromisoformat(source["date"]))
    patch("transformers.utils.chat_template_utils.datetime", clock).start()
    expected = []
    for name in REAL_MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        for length in [2, 5, 7, 9]:
            for with_tools in [True, False]:
                tokens = tokenizer.apply_chat_template(
                    source["messages"][:length],
                    tools=source["tools"] if with_tools else None,
                    add_generation_prompt=True,
                    return_dict=False,
                )
                digest = hashlib.sha256(str(tokens).encode()).hexdigest()
                expected.append({"model": name, "messages": length, "tools": with_tools, "sha256": digest})
    (FIXTURES / "chat" / "expected.jsonl").write_text("".join(json.dumps(row) + "\n" for row in expected))


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "tokenizer": make_tokenizer,
        "tiny": lambda: make_tiny(arguments.only),
        "adapters": make_adapters,
        "chat": make_chat,
        "real": make_real,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="of the tiny models, make these"
    )
    arguments = parser.parse_args()
    with torch.no_grad():
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
