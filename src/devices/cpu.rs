//! The CPU as one device, or as several that divide its threads and memory.

use std::sync::Arc;

use anyhow::Result;
use candle_core::Device;
use ibb_kernels::{Cpu, Level, Portable};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::{Backends, Devices, Profile};

/// For up to eight threads.
const BASE_STEP_ROWS: usize = 256;

/// What the process can take without swapping or passing its control group's limit.
pub fn free_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let own_group = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[pid]),
            false,
            ProcessRefreshKind::nothing(),
        );
        system.process(pid)?.cgroup_limits()
    });
    // A group's own figure for free memory counts the page cache as taken.
    let in_group = own_group
        .or_else(|| system.cgroup_limits())
        .map(|group| group.total_memory.saturating_sub(group.rss));
    system.available_memory().min(in_group.unwrap_or(u64::MAX)) as usize
}

pub fn open(count: usize, threads: usize, portable: bool) -> Result<Devices> {
    let (level, threads) = (Level::from_environment()?, (threads / count).max(1));
    let backends: Box<dyn Backends> = match portable {
        true => Box::new((0..count).map(|_| Arc::new(Portable::new(Device::Cpu))).collect::<Vec<_>>()),
        false => {
            Box::new((0..count).map(|_| Cpu::new(level, threads).map(Arc::new)).collect::<Result<Vec<_>>>()?)
        }
    };
    let step_rows = BASE_STEP_ROWS * threads.div_ceil(8).min(4);
    Ok(Devices {
        names: vec!["cpu".to_owned(); count],
        backend_name: format!("cpu {}", if portable { "portable" } else { level.name() }),
        is_exact: !portable,
        profile: Profile {
            step_rows,
            // More trials than a step has rows would only wait.
            most_conversations: step_rows,
            reserve_bytes: 384 << 20,
            counts_activations: false,
            cache_share: 0.8,
            largest_cache_bytes: usize::MAX,
            size_factor: if portable { 2 } else { 1 },
        },
        free_bytes: vec![free_memory() / count; count],
        fall_backs: Vec::new(),
        backends,
    })
}
