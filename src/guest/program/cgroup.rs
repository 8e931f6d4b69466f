//! Reads the container's own control group, version 1 or 2.
//!
//! An engine drops a limit that it cannot apply with only a warning, and can miss a kill, so the
//! kernel is the only one to ask.

use std::fs;

use crate::guest::protocol::{Limits, Resource};

/// Version 1 writes "no limit" as a number near `i64::MAX`.
const UNLIMITED: u64 = 1 << 60;

/// The limits that the kernel applies to this container.
pub fn limits() -> Limits {
    let number = |files: &[&str]| read(files)?.trim().parse().ok().filter(|n| *n < UNLIMITED);
    Limits {
        memory_bytes: number(&["memory.max", "memory/memory.limit_in_bytes"]),
        pids: number(&["pids.max", "pids/pids.max"]),
        cpus: cpus(),
    }
}

fn cpus() -> Option<f64> {
    let version_1 = || Some(read(&["cpu/cpu.cfs_quota_us"])? + &read(&["cpu/cpu.cfs_period_us"])?);
    let text = read(&["cpu.max"]).or_else(version_1)?;
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u32>().ok().map(f64::from));
    Some(numbers.next()?? / numbers.next()??)
}

/// How often the kernel has enforced each limit.
#[derive(Clone, Copy)]
pub struct LimitCounters {
    kills: u64,
    refused_forks: u64,
}

impl LimitCounters {
    pub fn now() -> Self {
        Self {
            kills: counter(&["memory.events", "memory/memory.oom_control"], "oom_kill "),
            refused_forks: counter(&["pids.events", "pids/pids.events"], "max "),
        }
    }

    /// The limit that was enforced since these counts were read, if any.
    pub fn hit_since(self) -> Option<Resource> {
        let now = Self::now();
        if now.kills > self.kills {
            Some(Resource::Memory)
        } else if now.refused_forks > self.refused_forks {
            Some(Resource::Processes)
        } else {
            None
        }
    }
}

fn counter(files: &[&str], key: &str) -> u64 {
    let text = read(files).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
}

/// The text of the first of these files that can be read.
fn read(files: &[&str]) -> Option<String> {
    files.iter().find_map(|file| fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok())
}
