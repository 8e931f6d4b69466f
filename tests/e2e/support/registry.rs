//! A stand-in on loopback for PyPI, npm, crates.io and Go's proxy, and for a company's mirror.
//! Each has a package `tiny` whose `N` is 7.

use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

use base64::Engine;
use bytes::Bytes;
use ralphbox::text::secrets::digest;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::engine::LABEL;
use super::server::{Server, whole};
use super::web::{Proxy, https};
use super::{LANGUAGES, Project, files_below};

pub const MIRROR: &str = "mirror.company.invalid";
pub const NPM_TARBALL: &str = "https://registry.npmjs.org/tiny/-/tiny-1.0.0.tgz";
const HOSTS: [&str; 5] =
    ["pypi.org", "registry.npmjs.org", "index.crates.io", "proxy.golang.org", MIRROR];
const GO_MODULE: [(&str, &str); 2] = [
    ("example.com/tiny@v1.0.0/go.mod", "module example.com/tiny\n"),
    ("example.com/tiny@v1.0.0/tiny.go", "package tiny\n\nconst N = 7\n"),
];
const TAR_TO_ZIP: &str = r#"
import sys, tarfile, zipfile
with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as tar, zipfile.ZipFile("/zip", "w") as zip:
    for file in tar:
        zip.writestr(file.name, tar.extractfile(file).read())
sys.stdout.buffer.write(open("/zip", "rb").read())
"#;

pub struct Registry {
    pub server: Server,
    pub proxy: Proxy,
    /// The file with its certificate authority.
    pub ca: String,
}

impl Registry {
    /// Sends all of ralphbox's traffic for this project to a new stand-in.
    pub fn serve(project: &mut Project) -> Self {
        static FILES: LazyLock<HashMap<String, Bytes>> = LazyLock::new(files);
        let files = &*FILES;
        let (server, ca) = https(project, &HOSTS, move |request| {
            let host = request.headers["host"].to_str().unwrap();
            let known =
                files.get(&format!("{host}{}", request.target)).or(files.get(&request.target));
            let kind = if request.target.ends_with('/') { "text/html" } else { "application/json" };
            let answer = hyper::Response::builder().header("content-type", kind);
            let body = whole(known.cloned().unwrap_or_default()).into_body();
            answer.status(if known.is_some() { 200 } else { 404 }).body(body).unwrap()
        });
        let proxy = Proxy::to(&server);
        project.env.push(("HTTPS_PROXY".into(), proxy.url.clone()));
        project.env.push(("RALPHBOX_CA_BUNDLE".into(), ca.clone()));
        Self { server, proxy, ca }
    }

    /// How often a path with this ending was asked for.
    pub fn downloads_of(&self, ending: &str) -> usize {
        let seen = self.server.seen();
        seen.iter().filter(|seen| seen.method == "GET" && seen.target.ends_with(ending)).count()
    }
}

/// The lines of `go.sum` for `tiny`.
pub fn go_sum() -> String {
    let hash = |files: &[(&str, &str)]| {
        let lines =
            files.iter().map(|(name, text)| format!("{}  {name}\n", digest(text.as_bytes())));
        base64::prelude::BASE64_STANDARD.encode(Sha256::digest(lines.collect::<String>()))
    };
    let (module, manifest) = (hash(&GO_MODULE), hash(&[("go.mod", GO_MODULE[0].1)]));
    format!("example.com/tiny v1.0.0 h1:{module}\nexample.com/tiny v1.0.0/go.mod h1:{manifest}\n")
}

/// By path, or by host and path.
fn files() -> HashMap<String, Bytes> {
    let scratch = Project::without_repository();
    let pack = |files: &[(&str, &str)], command: &str| {
        scratch.sh("rm -rf ./*");
        files.iter().for_each(|(path, text)| drop(scratch.write(path, text)));
        scratch.sh(&format!("tar -c $(find * -type f) | {command} >../packed"));
        Bytes::from(std::fs::read(scratch.home().join("packed")).unwrap())
    };
    let in_container = format!("docker run --rm --network=none {LABEL}");
    let zip = &format!("{in_container} --interactive {LANGUAGES} python3 -c '{TAR_TO_ZIP}'");
    let wheel = [
        ("tiny.py", "N = 7"),
        ("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"),
        (
            "tiny-1.0.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        (
            "tiny-1.0.dist-info/RECORD",
            "tiny.py,,\ntiny-1.0.dist-info/METADATA,,\ntiny-1.0.dist-info/WHEEL,,\n",
        ),
    ];
    let krate = [
        ("tiny-1.0.0/Cargo.toml", "[package]\nname = 'tiny'\nversion = '1.0.0'\n"),
        ("tiny-1.0.0/src/lib.rs", "pub const N: u8 = 7;"),
    ];
    let package = [
        ("package/package.json", r#"{"name": "tiny", "version": "1.0.0"}"#),
        ("package/index.js", "exports.N = 7"),
    ];
    let krate = pack(&krate, "gzip");
    let entry = json!({"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest(&krate)});
    let version = json!({"name": "tiny", "version": "1.0.0", "dist": {"tarball": NPM_TARBALL}});
    let listing =
        json!({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
    let text = |value: serde_json::Value| Bytes::from(value.to_string());
    let mut files: HashMap<String, Bytes> = [
        ("index.crates.io/config.json", text(json!({"dl": "https://index.crates.io/crate"}))),
        ("/config.json", text(json!({"dl": format!("https://{MIRROR}/crate"), "api": format!("https://{MIRROR}")}))),
        ("/ti/ny/tiny", text(entry)),
        ("/crate/tiny/1.0.0/download", krate),
        ("/tiny", text(listing)),
        ("/tiny/-/tiny-1.0.0.tgz", pack(&package, "gzip")),
        ("/example.com/tiny/@v/v1.0.0.info", text(json!({"Version": "v1.0.0"}))),
        ("/example.com/tiny/@v/v1.0.0.mod", GO_MODULE[0].1.into()),
        ("/example.com/tiny/@v/v1.0.0.zip", pack(&GO_MODULE, zip)),
    ]
    .map(|(path, bytes)| (path.to_owned(), bytes))
    .into();

    let tiny = (Path::new("tiny-1.0-py3-none-any.whl").to_owned(), pack(&wheel, zip).to_vec());
    scratch.sh(&format!("rm -rf ./*; {in_container} {LANGUAGES} tar -C /wheels -c . | tar -x"));
    for (file, bytes) in files_below(&scratch.top).into_iter().chain([tiny]) {
        let file = file.to_str().unwrap();
        let page = format!("<a href='/{file}'>{file}</a>");
        files.insert(format!("/simple/{}/", file.split('-').next().unwrap()), page.into());
        files.insert(format!("/{file}"), bytes.into());
    }
    files
}
