//! Where Podman's Docker API differs from Docker's: in how new volumes are made and filled.

use std::io;

use anyhow::Result;
use bollard::models::{ContainerCreateBody, VolumeCreateRequest};
use bollard::query_parameters::AttachContainerOptions;

use super::Docker;
use super::errors::engine_error;
use crate::sandbox::engine::Mount;

impl Docker {
    /// Creates the volumes that the container `idle` mounts, and unpacks `archive` over them.
    pub(super) async fn create_podman_volumes(
        &self,
        idle: ContainerCreateBody,
        mounts: &[Mount],
        archive: &[u8],
    ) -> Result<()> {
        // A volume that a mount creates gets no labels, so clean-up would not find it.
        for mount in idle.host_config.iter().flat_map(|host| host.mounts.iter().flatten()) {
            let labels = mount.volume_options.as_ref().and_then(|options| options.labels.clone());
            let volume =
                VolumeCreateRequest { name: mount.source.clone(), labels, ..Default::default() };
            self.api.create_volume(volume).await.map_err(engine_error("create a volume"))?;
        }
        let fill = |id: String| async move {
            // Podman copies the image's files into a volume, and sets its owner, when it first
            // prepares a container on it. Attaching makes it do so now, and runs nothing. It then
            // fails, because the container's program does not exist.
            let options =
                AttachContainerOptions { stream: true, stdout: true, ..Default::default() };
            let _ = self.api.attach_container(&id, Some(options)).await;
            // An upload does not cross from one mount into another.
            for mount in mounts {
                self.upload(&id, &mount.target, part_below(archive, &mount.target)?).await?;
            }
            Ok(())
        };
        self.with_idle_container(idle, fill).await
    }
}

/// Rewrites a container's mounts in the older syntax of binds. Podman obeys `nocopy` there, but ignores
/// a mount's `NoCopy`, which would let the image's own `/workspace` into the project.
pub(super) fn with_binds(mut body: ContainerCreateBody, mounts: &[Mount]) -> ContainerCreateBody {
    let bind = |mount: &Mount| {
        let access = if mount.read_only { "ro" } else { "rw" };
        let copy = if mount.from_image { "" } else { ",nocopy" };
        format!("{}:{}:{access}{copy}", mount.volume, mount.target)
    };
    let host = body.host_config.get_or_insert_default();
    host.mounts = None;
    host.binds = Some(mounts.iter().map(bind).collect());
    body
}

/// A tar archive of `folder` and the entries in it, with paths relative to that folder.
fn part_below(archive: &[u8], folder: &str) -> io::Result<Vec<u8>> {
    let mut part = tar::Builder::new(Vec::new());
    for entry in tar::Archive::new(archive).entries()? {
        let entry = entry?;
        let path = entry.path()?.into_owned();
        if let Ok(rest) = path.strip_prefix(folder.trim_start_matches('/')) {
            part.append_data(
                &mut entry.header().clone(),
                std::path::Path::new(".").join(rest),
                entry,
            )?;
        }
    }
    part.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_keeps_the_images_files_out_and_stays_read_only() {
        let mount = Mount {
            volume: "v".into(),
            target: "/w".into(),
            read_only: true,
            from_image: false,
            outlives_run: false,
        };
        let host = with_binds(ContainerCreateBody::default(), &[mount]).host_config.unwrap();
        assert_eq!(host.binds.unwrap(), ["v:/w:ro,nocopy"]);
    }

    #[test]
    fn each_mount_gets_its_own_entries_with_their_owners() {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, uid) in [("etc/passwd", 0), ("etcetera/x", 1), ("home", 7)] {
            let mut header = tar::Header::new_gnu();
            header.set_uid(uid);
            header.set_size(0);
            archive.append_data(&mut header, path, io::empty()).unwrap();
        }
        let archive = archive.into_inner().unwrap();
        let list = |folder| {
            let part = part_below(&archive, folder).unwrap();
            let mut part = tar::Archive::new(&part[..]);
            let entries = part.entries().unwrap().map(|entry| entry.unwrap().header().clone());
            entries
                .map(|header| (header.path().unwrap().into_owned(), header.uid().unwrap()))
                .collect::<Vec<_>>()
        };
        assert_eq!(list("/etc"), [("passwd".into(), 0)]);
        assert_eq!(list("/home"), [(".".into(), 7)]);
    }
}
