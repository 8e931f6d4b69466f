//! The programs that the tests take from an image, so that the host needs none of them.
//!
//! Chromium runs in a container. tmux, git-lfs, git-crypt, curl, unshare and mount are unpacked and
//! run on the host, since they work with its files, processes and loopback servers.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::engine::{container, docker};

/// `make test-images` builds it.
pub const IMAGE: &str = "ralphbox-test:programs";

/// The host's `PATH`, with the image's programs first.
pub fn path() -> String {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    format!("{}/bin:{}", FOLDER.get_or_init(unpack).display(), std::env::var("PATH").unwrap())
}

/// Unpacks each build of the image once, below Cargo's target folder.
fn unpack() -> PathBuf {
    let id = docker(&["image", "ls", "--quiet", IMAGE]);
    assert!(!id.is_empty(), "there is no image {IMAGE}: run `make test-images`");
    let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let folder = parent.join(format!("programs-{id}"));
    if folder.exists() {
        return folder;
    }
    let packed = container().args([&id, "tar", "-C", "/", "-c", "bundle"]).output().unwrap();
    assert!(packed.status.success(), "{}", String::from_utf8_lossy(&packed.stderr));
    fs_err::create_dir_all(parent).unwrap();
    let scratch = tempfile::tempdir_in(parent).unwrap();
    tar::Archive::new(&packed.stdout[..]).unpack(scratch.path()).unwrap();
    // Another test process may have been quicker.
    if let Err(error) = fs_err::rename(scratch.path().join("bundle"), &folder) {
        assert!(folder.exists(), "{error}");
    }
    folder
}
