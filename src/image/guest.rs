//! Gets the guest for an image's architecture: embedded by `build.rs`, or built once on the engine.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::TryLockError;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, DirEntry, include_dir};

use super::Images;
use super::archive::add_file;
use super::store::BuildRequest;
use crate::atomic_file;
use crate::config::dirs;
use crate::error::UserError;
use crate::sandbox::ImageProgress;
use crate::text::secrets::digest;

/// The guest for each architecture. One that `build.rs` could not get is empty.
static EMBEDDED: [(&str, &[u8]); 2] = [
    ("amd64", include_bytes!(concat!(env!("OUT_DIR"), "/guest-amd64"))),
    ("arm64", include_bytes!(concat!(env!("OUT_DIR"), "/guest-arm64"))),
];
/// The guest's sources.
static PACKAGE: Dir = include_dir!("$OUT_DIR/guest-package");

const RUST_IMAGE: &str = "rust:1.95-slim";
/// Names another image to build in. It is not a setting, since one project must not choose what
/// builds the guest of every other.
const RUST_IMAGE_VARIABLE: &str = "RALPHBOX_RUST_IMAGE";

/// Builds a static guest. With `--target`, `RUSTFLAGS` does not apply to procedural macros, which
/// cannot be static.
const DOCKERFILE: &str = r#"ARG RUST
FROM ${RUST}
USER 0
COPY . /build
RUN cd /build \
 && if [ -s ca-bundle.pem ]; then export CARGO_HTTP_CAINFO=/build/ca-bundle.pem; fi \
 && target=$(rustc --print host-tuple) \
 && RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --release --target "$target" --target-dir target \
 && mv "target/$target/release/guest" /guest \
 && rm -rf /build
"#;

type Files<'a> = BTreeMap<&'a Path, &'a [u8]>;

impl Images<'_> {
    /// The program that is PID 1 in this image's containers.
    pub async fn guest(&self, image: &str) -> Result<Cow<'static, [u8]>> {
        let architecture = self.engine.existing_image(image).await?.architecture;
        ensure!(
            !architecture.is_empty() && architecture.chars().all(|c| c.is_ascii_alphanumeric()),
            UserError::environment(
                format!("the image {image} names no valid architecture"),
                "build it again with --platform",
            )
        );
        match EMBEDDED.iter().find(|(name, program)| *name == architecture && !program.is_empty()) {
            Some((_, program)) => Ok(Cow::Borrowed(*program)),
            None => self.cached_guest(&architecture).await.map(Cow::Owned),
        }
    }

    /// Reads the guest from the state folder, after building it if it is not there.
    async fn cached_guest(&self, architecture: &str) -> Result<Vec<u8>> {
        let mut sources = Files::from([(Path::new("Dockerfile"), DOCKERFILE.as_bytes())]);
        add_files(&PACKAGE, &mut sources);
        let inputs = digest(&postcard::to_stdvec(&sources)?);
        let folder = dirs::state()?.join("guests");
        let path = folder.join(format!("{architecture}-{}", &inputs[..16]));
        if !path.exists() {
            fs_err::create_dir_all(&folder)?;
            let _lock = self.lock(&folder.join(format!("{architecture}.lock"))).await?;
            if !path.exists() {
                // The same name each time, so the next build removes an image that a crash left.
                let name = digest(path.as_os_str().as_encoded_bytes());
                let tag = format!("ralphbox-guest:{}", &name[..12]);
                let program = self.build_guest(architecture, &tag, sources).await?;
                atomic_file::write(&path, program)?;
            }
        }
        Ok(fs_err::read(path)?)
    }

    /// Locks a file. It polls, since Ctrl-C could not end a thread that waits for a lock.
    async fn lock(&self, path: &Path) -> Result<std::fs::File> {
        let file = fs_err::File::create(path)?.into_file();
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    (self.progress)(ImageProgress::Detail(
                        "Waiting for another build of the guest",
                    ));
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Ok(()) => return Ok(file),
            }
        }
    }

    async fn build_guest(
        &self,
        architecture: &str,
        tag: &str,
        files: Files<'_>,
    ) -> Result<Vec<u8>> {
        let platform = format!("linux/{architecture}");
        let rust = self.rust_image(architecture, &platform).await?;
        let step = format!("Building the {architecture} guest in {rust}, which is needed once");
        (self.progress)(ImageProgress::Step(&step));
        let mut context = tar::Builder::new(Vec::new());
        let authorities = (Path::new("ca-bundle.pem"), self.ca_bundle.as_bytes());
        for (name, content) in files.into_iter().chain([authorities]) {
            add_file(&mut context, name, content)?;
        }
        let request = BuildRequest {
            arguments: &[("RUST", &rust)],
            platform: Some(platform),
            ..BuildRequest::new(tag.to_owned(), context.into_inner()?)
        };
        self.build(request).await.context(UserError::environment(
            format!("cannot build the {architecture} guest"),
            format!(
                "the engine must run {architecture} programs and reach crates.io; \
                 see --build-network, --ca-bundle and {RUST_IMAGE_VARIABLE}"
            ),
        ))?;
        self.engine.take_built_file(tag, "/guest").await
    }

    /// The name of the image to build the guest in. It is pulled if it is missing.
    async fn rust_image(&self, architecture: &str, platform: &str) -> Result<String> {
        let chosen = std::env::var(RUST_IMAGE_VARIABLE).ok().filter(|name| !name.is_empty());
        let name = chosen.as_deref().unwrap_or(RUST_IMAGE);
        let has_architecture = async || {
            let found = self.engine.inspect_image(name).await?;
            anyhow::Ok(found.is_some_and(|image| image.architecture == architecture))
        };
        let unavailable = || {
            UserError::environment(
                format!("cannot get {name} for {architecture}, to build the guest in"),
                format!("name an {architecture} image that has Rust in {RUST_IMAGE_VARIABLE}"),
            )
        };
        if !has_architecture().await? {
            (self.progress)(ImageProgress::Step(&format!("Pulling {name} for {architecture}")));
            self.engine.pull(name, platform, self.progress).await.with_context(unavailable)?;
            // An engine may hand over the only architecture that an image has. The default has
            // them all, and an engine that keeps several describes only its own.
            ensure!(chosen.is_none() || has_architecture().await?, unavailable());
        }
        Ok(name.to_owned())
    }
}

fn add_files(folder: &'static Dir, files: &mut Files) {
    for entry in folder.entries() {
        match entry {
            DirEntry::Dir(folder) => add_files(folder, files),
            DirEntry::File(file) => {
                files.insert(file.path(), file.contents());
            }
        }
    }
}
