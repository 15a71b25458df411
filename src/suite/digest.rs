//! SHA-256 as text.

use sha2::{Digest, Sha256};

pub fn sha256_hex(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The form of the reference harness's hashes in `run.json`.
pub(super) fn short_hash(bytes: &[u8]) -> String {
    sha256_hex(bytes)[..12].to_owned()
}
