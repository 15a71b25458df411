"""Writes tests/fixtures: what `transformers` computes, for our decoder and templates to match.

Needs torch and transformers (the committed files are from transformers 5.27.1). `real` downloads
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

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
REAL_MODELS = [
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
DECODED = 8
TINY_VOCABULARY = 269
END_TOKEN = 256

COMMON: dict[str, Any] = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}
GEMMA: dict[str, Any] = COMMON | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 70,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": TINY_VOCABULARY,
}
WINDOW, FULL = "sliding_attention", "full_attention"


def tiny_configs() -> dict[str, Any]:
    return {
        "gemma4-shared": transformers.Gemma4TextConfig(
            **GEMMA,
            num_hidden_layers=6,
            layer_types=[WINDOW, FULL, WINDOW, FULL, WINDOW, FULL],
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=12,
        ),
        "gemma4-experts": transformers.Gemma4TextConfig(
            **GEMMA,
            num_hidden_layers=3,
            layer_types=[WINDOW, WINDOW, FULL],
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=6,
            top_k_experts=2,
            moe_intermediate_size=12,
        ),
        "llama": transformers.LlamaConfig(
            **COMMON,
            num_hidden_layers=2,
            head_dim=32,
            tie_word_embeddings=False,
            rope_parameters={
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        ),
        "smollm3": transformers.SmolLM3Config(
            **COMMON | {"hidden_size": 64}, num_hidden_layers=3, no_rope_layers=[1, 0, 1]
        ),
        "granite": transformers.GraniteMoeHybridConfig(
            **COMMON | {"hidden_size": 64},
            num_hidden_layers=2,
            layer_types=["attention"] * 2,
            num_local_experts=0,
            num_experts_per_tok=0,
            shared_intermediate_size=56,
            position_embedding_type="rope",
            attention_multiplier=0.15,
            embedding_multiplier=3.0,
            residual_multiplier=0.4,
            logits_scaling=2.0,
            tie_word_embeddings=True,
        ),
    }


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def randomise(model: Any) -> None:
    """Moves every weight off its initial value, where a missing step would not show."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            # Gemma 4 does not scale its attention scores; its trained norms do.
            centre = 0.6 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0
            tensor.uniform_(0.6 * centre, 1.4 * centre)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)


def load_oracle(source: str | Path, attention: str) -> Any:
    """The model in f32, but with the embedding scales that it has when loaded in bf16."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation=attention
    )
    for name, buffer in model.named_buffers():
        if name.endswith("embed_scale"):
            buffer.copy_(buffer.bfloat16())
    return model


def last_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([tokens]), logits_to_keep=DECODED, use_cache=False).logits
    return logits[0].float()


def write_expected(model: Any, tokens: list[int], path: Path, in_bf16: Any = None) -> None:
    """Stores the last positions' logits: the likeliest tokens', and 300 spread over the rest."""
    logits = last_logits(model, tokens)
    spread = torch.linspace(0, logits.shape[1] - 1, 300).long()
    columns = torch.cat([logits.topk(20).indices.flatten(), spread]).unique()
    tensors = {"tokens": torch.tensor(tokens), "columns": columns, "logits": logits[:, columns]}
    if in_bf16 is not None:
        tensors["bf16_error"] = (last_logits(in_bf16, tokens) - logits).abs().max() / logits.std()
    save_file({name: tensor.float().contiguous() for name, tensor in tensors.items()}, path)


def nest_in_older_spelling(folder: Path) -> None:
    """Lays a Gemma 4 checkpoint out as the released multimodal ones are."""
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": GEMMA["global_head_dim"], "num_global_key_value_heads": 1}
    write_json(folder / "config.json", {"model_type": "gemma4", "text_config": config})
    weights = load_file(folder / "model.safetensors")
    weights = {k.replace("model.", "model.language_model.", 1): v.clone() for k, v in weights.items()}
    weights["model.vision_tower.patch.weight"] = torch.zeros(2, 2, dtype=torch.bfloat16)
    save_file(weights, folder / "model.safetensors")


def make_tiny() -> None:
    for name, config in tiny_configs().items():
        torch.manual_seed(7)
        folder = FIXTURES / "tiny" / name
        model = transformers.AutoModelForCausalLM.from_config(config)
        randomise(model)
        model.bfloat16().save_pretrained(folder, max_shard_size="100KB" if name == "llama" else "1GB")
        tokens = torch.randint(TINY_VOCABULARY, (330,)).tolist()
        in_bf16 = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )
        write_expected(load_oracle(folder, "eager"), tokens, folder.with_suffix(".expected"), in_bf16)
        if name == "gemma4-experts":
            nest_in_older_spelling(folder)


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
        "tiny": make_tiny,
        "chat": make_chat,
        "real": make_real,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    with torch.no_grad():
        for part in parser.parse_args().parts:
            parts[part]()


if __name__ == "__main__":
    main()
