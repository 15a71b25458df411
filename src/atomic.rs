//! Writes after which a reader, or a process that resumes after a kill, finds the old file or the
//! new, and never half of one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

fn replace(path: &Path, suffix: &str, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let temporary = path.with_added_extension(suffix);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // What a full disk left of it would keep the disk full.
    fill(&temporary)
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// For a folder that this process alone writes to.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, "tmp", |temporary| fs::write(temporary, content))
}

/// As [`write`], for a file that must be whole after a power cut too.
pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, "tmp", |temporary| {
        let mut file = File::create(temporary)?;
        file.write_all(content).and_then(|()| file.sync_data())
    })
}

/// For a folder that other processes write to as well.
pub fn write_shared(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, &format!("{}.tmp", std::process::id()), |temporary| fs::write(temporary, content))
}

/// The copy takes the content alone: its source may be read-only, or its disk may have no modes.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    replace(to, "tmp", |temporary| {
        let mut file = File::create(temporary)?;
        io::copy(&mut File::open(from)?, &mut file).and_then(|_| file.sync_data())
    })
}
