//! When a volume was last used, and how full it is.

/// The state in which the last command left a volume.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct VolumeUsage {
    /// When that command ended, as a Unix second.
    pub last_used: u64,
    /// An upper bound of the bytes in the volumes.
    pub disk_used: u64,
}

impl VolumeUsage {
    /// For a volume whose state is not known. It makes the guest wait for the next second, and
    /// measure the disk.
    pub const UNKNOWN: Self = Self { last_used: u32::MAX as u64, disk_used: u64::MAX / 2 };
}
