"""Models of `transformers` with random weights, and their checkpoints in the released number formats."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .stage import Json

Weights = dict[str, torch.Tensor]

FP8_BLOCK = 128
MXFP4_BLOCK = 32
GPTQ_GROUP = 128


def randomise(model: Any) -> None:
    """Moves every weight off its initial value, where a missing step would not show."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            # The decay is slow, so that the state of a forked prefix still affects the logits.
            tensor.uniform_(-6.0, -2.0)
        elif name.endswith("bias"):
            # The biases of gpt-oss's experts are large enough to reach its clamps.
            tensor.normal_(std=4.0 if name.endswith("gate_up_proj_bias") else 0.3)
        elif name.endswith("sinks"):
            tensor.uniform_(2.0, 6.0)
        elif tensor.dim() == 1:
            # Gemma 4 does not scale its attention scores; its trained norms do.
            centre = 0.6 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0
            tensor.uniform_(0.6 * centre, 1.4 * centre)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)


def generate(config: Json, device: str, has_long_prompts: bool) -> Any:
    """A model in bf16 that computes with plain operations."""
    # One wrong page among fifty shows only if attention is peaked and has a large output. Both also magnify
    # every rounding, so a model with short prompts gets less of them.
    score_spread, attention_gain = (2.0, 8) if has_long_prompts else (0.5, 2)
    torch.manual_seed(7)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config),
            dtype=torch.bfloat16,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    weights = model.state_dict()
    # These norms add one to their weights, which therefore start as zeros.
    offsets = [
        tensor for name, tensor in weights.items() if name.endswith("norm.weight") and not tensor.any()
    ]
    randomise(model)
    for name, attention in model.named_modules():
        if name.endswith("self_attn"):
            attention.o_proj.weight.mul_(attention_gain)
            if hasattr(attention, "q_norm"):
                centre = (score_spread / (attention.scaling * attention.head_dim**0.5)) ** 0.5
                for norm in [attention.q_norm, attention.k_norm]:
                    norm.weight.mul_(centre / norm.weight.mean())
    # Beside a small embedding, each random recurrent layer doubles the rounding errors of those before it.
    if any("linear_attn" in name for name in weights):
        model.get_input_embeddings().weight.normal_()
    for tensor in offsets:
        tensor.sub_(1)
    return model.eval()


def to_fp8(weights: Weights) -> Json:
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weight = weights[name]
        rows, columns = weight.shape
        grid = [-(-side // FP8_BLOCK) for side in weight.shape]
        # The scales are powers of two, so that bf16 holds the dequantised values exactly.
        least = (weight.abs().max().float() / torch.finfo(torch.float8_e4m3fn).max).log2().ceil()
        scales = 2.0 ** (least + torch.randint(3, grid, device=weight.device))
        spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[:rows, :columns]
        weights[name] = (weight / spread).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales
        weight.copy_(weights[name].float() * spread)
    return {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}


def to_mxfp4(weights: Weights) -> Json:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = weights.pop(name)
        count, inputs, outputs = weight.shape
        grid = (count, outputs, inputs // MXFP4_BLOCK)
        # Random codes have a spread of about 3, and an exponent's bias is 127.
        exponent = 125 - inputs.bit_length() // 2
        blocks = torch.randint(256, (*grid, MXFP4_BLOCK // 2), dtype=torch.uint8, device=weight.device)
        scales = torch.randint(exponent - 1, exponent + 2, grid, dtype=torch.uint8, device=weight.device)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
    return {"quant_method": "mxfp4"}


def to_gptq(weights: Weights) -> Json:
    """Four bits, with the inputs in the order of their activations, here a random one for each width."""
    orders: dict[int, torch.Tensor] = {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weight = weights.pop(name)
        rows, columns = weight.shape
        groups = orders.setdefault(columns, torch.randperm(columns, device=weight.device) // GPTQ_GROUP)
        # The scales are powers of two, so that bf16 holds the dequantised values exactly.
        least = (weight.float().std() / 3).log2().round()
        scales = 2.0 ** (least + torch.randint(2, (-(-columns // GPTQ_GROUP), rows), device=weight.device))
        codes = (weight.T / scales[groups]).round().clamp(-8, 7)
        weight.copy_((codes * scales[groups]).T)
        shifts = 4 * torch.arange(8, device=weight.device).view(1, 8, 1)
        module = name.removesuffix(".weight")
        weights[f"{module}.qweight"] = ((codes.long() + 8).reshape(-1, 8, rows) << shifts).sum(1).int()
        weights[f"{module}.qzeros"] = torch.full((len(scales), rows // 8), 0x77777777, dtype=torch.int32)
        weights[f"{module}.scales"] = scales.half()
        weights[f"{module}.g_idx"] = groups.int()
    return {"quant_method": "gptq", "bits": 4, "group_size": GPTQ_GROUP, "desc_act": True}


def save(model: Any, number_format: str, folder: Path) -> None:
    """Writes the checkpoint. A narrow format leaves the model with the values that it stands for."""
    weights = model.state_dict()
    if number_format != "bf16":
        converters = {"fp8": to_fp8, "gptq": to_gptq, "mxfp4": to_mxfp4}
        model.config.quantization_config = converters[number_format](weights)
    model.save_pretrained(folder, state_dict=weights)
