//! The supported dialects, and their detection from a template.

use super::call::ReadCalls;
use super::spec::{Calls, Dialect, Syntax, Thinking};
use super::{gemma4, harmony, invoke, json, muse, pythonic, section, tagged};

/// Detection tries the dialects in this order, which matters because some share markers.
pub const DIALECTS: [Dialect; 18] = [
    GEMMA4,
    HARMONY,
    COHERE,
    MISTRAL,
    GLM,
    QWEN_XML,
    HERMES,
    PYTHONIC,
    PHI4,
    GRANITE3,
    LLAMA3,
    NEMOTRON,
    DEEPSEEK3,
    DEEPSEEK3_1,
    DSML,
    KIMI,
    MINIMAX,
    MUSE,
];

impl Dialect {
    pub fn named(name: &str) -> Option<Self> {
        DIALECTS.into_iter().find(|dialect| dialect.name == name)
    }

    pub fn detect(template: &str) -> Option<Self> {
        let has_all = |signature: &&[&str]| signature.iter().all(|text| template.contains(text));
        DIALECTS.into_iter().find(|dialect| dialect.signatures.iter().any(has_all))
    }
}

const THINK: Thinking = Thinking { open: "<think>", label: "", close: "</think>", separator: "\n\n" };

const fn marked(openers: &'static [&'static str], read: ReadCalls) -> Syntax {
    Syntax::Inline { openers, read, unmarked: None }
}

pub const HERMES: Dialect = Dialect {
    name: "hermes",
    signatures: &[&["<tool_call>"]],
    stops: &["<|im_end|>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls { syntax: marked(&["<tool_call>"], json::read_hermes), write: json::write_hermes },
};

const QWEN_XML: Dialect = Dialect {
    name: "qwen-xml",
    signatures: &[&["<function=", "<parameter="]],
    calls: Calls { syntax: marked(&["<tool_call>"], tagged::read_qwen), write: tagged::write_qwen },
    ..HERMES
};

const GLM: Dialect = Dialect {
    name: "glm",
    signatures: &[&["<arg_key>"]],
    stops: &["<|user|>", "<|observation|>", "<|endoftext|>"],
    thinking: Thinking { separator: "\n", ..THINK },
    wrappers: &[],
    calls: Calls { syntax: marked(&["<tool_call>"], tagged::read_glm), write: tagged::write_glm },
};

const GEMMA4: Dialect = Dialect {
    name: "gemma4",
    signatures: &[&["<|tool_call>"]],
    stops: &["<turn|>", "<|tool_response>"],
    thinking: Thinking { open: "<|channel>", label: "thought\n", close: "<channel|>", separator: "" },
    wrappers: &[],
    calls: Calls { syntax: marked(&["<|tool_call>"], gemma4::read), write: gemma4::write },
};

const HARMONY: Dialect = Dialect {
    name: "harmony",
    signatures: &[&["<|channel|>"]],
    stops: &["<|return|>", "<|call|>"],
    thinking: Thinking {
        open: "<|channel|>analysis<|message|>",
        label: "",
        close: "<|end|>",
        separator: "<|start|>assistant",
    },
    wrappers: &[["<|channel|>final<|message|>", "<|return|>"]],
    calls: Calls {
        syntax: Syntax::Channels { openers: &[harmony::TO_FUNCTION], split: harmony::split },
        write: harmony::write,
    },
};

const COHERE: Dialect = Dialect {
    name: "cohere",
    signatures: &[&["<|START_ACTION|>"], &["<|START_RESPONSE|>"]],
    stops: &["<|END_OF_TURN_TOKEN|>"],
    thinking: Thinking { open: "<|START_THINKING|>", label: "", close: "<|END_THINKING|>", separator: "" },
    wrappers: &[["<|START_RESPONSE|>", "<|END_RESPONSE|>"], ["<|START_TEXT|>", "<|END_TEXT|>"]],
    calls: Calls { syntax: marked(&["<|START_ACTION|>"], json::read_cohere), write: json::write_cohere },
};

pub const MISTRAL: Dialect = Dialect {
    name: "mistral",
    signatures: &[&["[TOOL_CALLS]"]],
    stops: &["</s>"],
    thinking: Thinking { open: "[THINK]", label: "", close: "[/THINK]", separator: "" },
    wrappers: &[],
    calls: Calls { syntax: marked(&["[TOOL_CALLS]"], json::read_mistral), write: json::write_mistral },
};

const PYTHONIC: Dialect = Dialect {
    name: "pythonic",
    signatures: &[&["<|tool_call_start|>"], &["<|tool_list_start|>"]],
    stops: &["<|im_end|>", "<|eot_id|>", "<|eom_id|>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls {
        syntax: Syntax::Inline {
            openers: &["<|tool_call_start|>", "<|python_tag|>"],
            read: pythonic::read,
            unmarked: Some(pythonic::has_shape),
        },
        write: pythonic::write,
    },
};

const PHI4: Dialect = Dialect {
    name: "phi4",
    signatures: &[&["<|/tool|>"]],
    stops: &["<|end|>", "<|endoftext|>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls { syntax: marked(&["<|tool_call|>"], json::read_phi4), write: json::write_phi4 },
};

pub const GRANITE3: Dialect = Dialect {
    name: "granite3",
    signatures: &[&["<|start_of_role|>", "<|tool_call|>"]],
    stops: &["<|end_of_text|>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls {
        syntax: marked(&["<|tool_call|>", "<tool_call>"], json::read_granite3),
        write: json::write_granite3,
    },
};

const LLAMA3: Dialect = Dialect {
    name: "llama3",
    signatures: &[&["<|start_header_id|>", "ipython"]],
    stops: &["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls {
        syntax: Syntax::Inline {
            openers: &["<|python_tag|>"],
            read: json::read_llama3,
            unmarked: Some(json::has_llama3_shape),
        },
        write: json::write_llama3,
    },
};

const NEMOTRON: Dialect = Dialect {
    name: "nemotron",
    signatures: &[&["<TOOLCALL>"]],
    stops: &["<SPECIAL_12>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls { syntax: marked(&["<TOOLCALL>"], json::read_nemotron), write: json::write_nemotron },
};

const DEEPSEEK3: Dialect = Dialect {
    name: "deepseek3",
    signatures: &[&["<｜tool▁calls▁begin｜>", "```json"]],
    stops: &["<｜end▁of▁sentence｜>"],
    thinking: THINK,
    wrappers: &[],
    calls: Calls {
        syntax: marked(&section::DEEPSEEK.openers, section::read_deepseek3),
        write: section::write_deepseek3,
    },
};

const DEEPSEEK3_1: Dialect = Dialect {
    name: "deepseek3.1",
    signatures: &[&["<｜tool▁calls▁begin｜>"]],
    thinking: Thinking { separator: "", ..THINK },
    calls: Calls {
        syntax: marked(&section::DEEPSEEK.openers, section::read_deepseek3_1),
        write: section::write_deepseek3_1,
    },
    ..DEEPSEEK3
};

const DSML: Dialect = Dialect {
    name: "dsml",
    // Templates join the tags from these parts. DeepSeek V4's block has another name.
    signatures: &[&["｜DSML｜", "function_calls>"]],
    calls: Calls {
        syntax: marked(&[invoke::DSML.block[0]], |cursor, tools| invoke::DSML.read(cursor, tools)),
        write: |calls| invoke::DSML.write(calls),
    },
    ..DEEPSEEK3_1
};

pub const KIMI: Dialect = Dialect {
    name: "kimi",
    signatures: &[&["<|tool_calls_section_begin|>"]],
    stops: &["<|im_end|>"],
    thinking: Thinking { separator: "", ..THINK },
    wrappers: &[],
    calls: Calls { syntax: marked(&section::KIMI.openers, section::read_kimi), write: section::write_kimi },
};

const MINIMAX: Dialect = Dialect {
    name: "minimax",
    signatures: &[&["<minimax:tool_call>"]],
    stops: &["[e~["],
    thinking: THINK,
    wrappers: &[],
    calls: Calls {
        syntax: marked(&[invoke::MINIMAX.block[0]], |cursor, tools| invoke::MINIMAX.read(cursor, tools)),
        write: |calls| invoke::MINIMAX.write(calls),
    },
};

const MUSE: Dialect = Dialect {
    name: "muse",
    signatures: &[&["<atem:function_calls>", "to=self"]],
    stops: &["<|eot|>"],
    thinking: Thinking {
        open: " to=self<|message|>",
        label: "",
        close: "<|eom|>",
        separator: "<|start|>assistant",
    },
    wrappers: &[[" to=user<|message|>", "<|eot|>"]],
    calls: Calls {
        syntax: Syntax::Channels { openers: &[invoke::ATEM.block[0]], split: muse::split },
        write: muse::write,
    },
};
