//! Gives any text to every dialect. It compiles the readers' sources alone, and not the engine.
#![no_main]
#![allow(dead_code, unused_imports, reason = "the program uses the rest of these modules")]

#[path = "../../src/chat/dialect/mod.rs"]
mod dialect;
#[path = "../../src/pyjson/mod.rs"]
mod pyjson;
#[path = "../../src/trial/reply.rs"]
mod trial;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| dialect::properties::check(&String::from_utf8_lossy(bytes)));
