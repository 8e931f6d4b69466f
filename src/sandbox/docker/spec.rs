//! Builds Docker's settings for a container, as a pure function of its specification.

use std::collections::HashMap;

use bollard::models::{
    self, ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, MountType,
    MountVolumeOptions, ResourcesUlimits,
};

use super::owner::Labels;
use crate::domain::RunId;
use crate::sandbox::engine::{ContainerSpec, HOSTNAME, Mount};

pub const RUN_LABEL: &str = "ralphbox.run";
const ROLE_LABEL: &str = "ralphbox.role";
const CPU_PERIOD: i64 = 100_000;

/// The settings of a sandbox's container. `owner` has the labels of this state folder.
pub fn sandbox(owner: &Labels, spec: &ContainerSpec) -> ContainerCreateBody {
    let memory = spec.resources.memory_bytes as i64;
    // Files in memory count against the limit, so each of these gets only a share of it.
    let scratch = |path: &str| {
        (path.to_owned(), format!("rw,exec,nosuid,nodev,mode=1777,size={}", memory / 2))
    };
    let base = container(owner, &spec.run, spec.role, &spec.image, &spec.mounts);
    ContainerCreateBody {
        entrypoint: Some(vec![spec.program.into()]),
        user: Some(spec.user.clone()),
        env: Some(spec.env.clone()),
        hostname: Some(HOSTNAME.into()),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        // PID 1 sees the end of its input when the controller hangs up, however that happens.
        open_stdin: Some(true),
        stdin_once: Some(true),
        // PID 1 has no handler for SIGTERM, and would make `docker stop` wait.
        stop_signal: Some("SIGKILL".into()),
        host_config: Some(HostConfig {
            auto_remove: Some(true),
            readonly_rootfs: Some(!spec.writable_root),
            init: Some(false),
            ipc_mode: Some("private".into()),
            extra_hosts: Some(vec![format!("{HOSTNAME}:127.0.0.1")]),
            tmpfs: Some(HashMap::from(["/tmp", "/var/tmp"].map(scratch))),
            shm_size: Some(memory / 2),
            memory: Some(memory),
            memory_swap: Some(memory),
            // Unlike `NanoCpus`, a quota may exceed the machine's processors.
            cpu_period: Some(CPU_PERIOD),
            cpu_quota: Some((spec.resources.cpus * CPU_PERIOD as f64) as i64),
            pids_limit: Some(spec.resources.pids.into()),
            // A core dump would be written by the host's own handler.
            ulimits: Some(vec![ResourcesUlimits {
                name: Some("core".into()),
                soft: Some(0),
                hard: Some(0),
            }]),
            runtime: spec.runtime.clone(),
            ..base.host_config.clone().unwrap_or_default()
        }),
        ..base
    }
}

/// Skips the engine's network setup, which is much of a container's start even for the network `none`.
/// runc does not need it: it makes the namespace and brings loopback up. Other runtimes may rely on it.
pub fn without_network_setup(body: ContainerCreateBody) -> ContainerCreateBody {
    ContainerCreateBody { network_disabled: Some(true), ..body }
}

/// The settings of a container that is never started.
pub fn idle(owner: &Labels, run: &RunId, image: &str, mounts: &[Mount]) -> ContainerCreateBody {
    ContainerCreateBody {
        entrypoint: Some(vec!["/never-started".into()]),
        ..container(owner, run, "idle", image, mounts)
    }
}

/// The settings that every container has.
fn container(
    owner: &Labels,
    run: &RunId,
    role: &str,
    image: &str,
    mounts: &[Mount],
) -> ContainerCreateBody {
    let with = |mut labels: Labels, name: &str, value: &str| {
        labels.insert(name.to_owned(), value.to_owned());
        labels
    };
    let run_labels = with(owner.clone(), RUN_LABEL, run.as_str());
    let mount = |mount: &Mount| models::Mount {
        typ: Some(MountType::VOLUME),
        source: Some(mount.volume.clone()),
        target: Some(mount.target.clone()),
        read_only: Some(mount.read_only),
        volume_options: Some(MountVolumeOptions {
            no_copy: Some(!mount.from_image),
            labels: Some(if mount.outlives_run { owner.clone() } else { run_labels.clone() }),
            ..Default::default()
        }),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(image.into()),
        working_dir: Some("/".into()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        host_config: Some(HostConfig {
            network_mode: Some("none".into()),
            cap_drop: Some(vec!["ALL".into()]),
            security_opt: Some(vec!["no-new-privileges".into()]),
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            mounts: Some(mounts.iter().map(mount).collect()),
            ..Default::default()
        }),
        labels: Some(with(run_labels.clone(), ROLE_LABEL, role)),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::sandbox::engine::Resources;

    #[test]
    fn a_sandbox_gets_exactly_these_host_settings() {
        let spec = ContainerSpec {
            run: RunId::parse("1").unwrap(),
            role: "agent",
            image: "image".into(),
            program: "/guest",
            user: "1000:1000".into(),
            env: Vec::new(),
            mounts: vec![Mount {
                volume: "v".into(),
                target: "/w".into(),
                read_only: false,
                from_image: false,
                outlives_run: false,
            }],
            resources: Resources { memory_bytes: 2000, cpus: 0.5, pids: 7 },
            runtime: Some("runsc".into()),
            writable_root: false,
        };
        let scratch = "rw,exec,nosuid,nodev,mode=1777,size=1000";
        let expected = json!({
            "NetworkMode": "none", "ExtraHosts": ["sandbox:127.0.0.1"], "IpcMode": "private",
            "CapDrop": ["ALL"], "SecurityOpt": ["no-new-privileges"], "ReadonlyRootfs": true,
            "AutoRemove": true, "Init": false, "LogConfig": {"Type": "none"}, "Runtime": "runsc",
            "Memory": 2000, "MemorySwap": 2000, "CpuPeriod": 100_000, "CpuQuota": 50_000, "PidsLimit": 7,
            "ShmSize": 1000, "Tmpfs": {"/tmp": scratch, "/var/tmp": scratch},
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
            "Mounts": [{
                "Type": "volume", "Source": "v", "Target": "/w", "ReadOnly": false,
                "VolumeOptions": {"NoCopy": true, "Labels": {"ralphbox.run": "1", "ralphbox.owner": "me"}},
            }],
        });
        let owner = Labels::from([("ralphbox.owner".into(), "me".into())]);
        assert_eq!(serde_json::to_value(sandbox(&owner, &spec).host_config).unwrap(), expected);
    }
}
