//! Writes and reads an exported record: a gzipped tar archive, whose first entry names its version.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use regex::Regex;

use crate::domain::RunId;
use crate::error::{UserError, UserErrorKind};
use crate::git::Store;
use crate::journal::RunFolder;
use crate::ops::Recording;

const VERSION_ENTRY: &str = "ralphbox-record";
const VERSION: u32 = 1;
const PACK: &str = "objects.pack";
/// The most that a record may unpack to.
const MAX_BYTES: u64 = 8 << 30;
const MAX_JOURNAL_BYTES: u64 = 512 << 20;
const MAX_ENTRIES: usize = 100_000;

/// Whether this path in a run's folder belongs in a record. Besides the version and the pack,
/// nothing else is written or unpacked.
fn is_part(name: &str) -> bool {
    static PART: LazyLock<Regex> = LazyLock::new(|| {
        let names = r"journal\.jsonl|task\.md|logs/[0-9]{1,9}-prompt\.md|exchanges/[0-9]{1,9}\.jsonl|store\.git/(shallow|packed-refs)";
        Regex::new(&format!("^({names})$")).expect("valid")
    });
    PART.is_match(name)
}

impl Recording {
    /// Whether a file begins as every record does. A tar archive begins with its first entry's name.
    pub fn is_record(file: std::fs::File) -> bool {
        let mut name = [0; VERSION_ENTRY.len()];
        GzDecoder::new(BufReader::new(file)).read_exact(&mut name).is_ok()
            && name == VERSION_ENTRY.as_bytes()
    }

    /// Writes the record as an archive.
    pub fn export(&self, to: &std::fs::File) -> Result<()> {
        let mut archive =
            tar::Builder::new(GzEncoder::new(BufWriter::new(to), Compression::new(3)));
        let version = format!("{VERSION}\n");
        append(&mut archive, VERSION_ENTRY, version.len() as u64, version.as_bytes())?;
        for folder in ["", "logs/", "exchanges/", "store.git/"] {
            let files = self.folder.path().join(folder).read_dir().into_iter().flatten().flatten();
            let mut names: Vec<String> =
                files.map(|file| format!("{folder}{}", file.file_name().display())).collect();
            names.sort();
            for name in names.iter().filter(|name| is_part(name)) {
                let file = fs_err::File::open(self.folder.path().join(name))?;
                append(&mut archive, name, file.metadata()?.len(), file)?;
            }
        }
        // A run that is going on may have named more by now.
        let now = Self::of_run(self.folder.clone())?;
        let mut pack = tempfile::tempfile_in(self.folder.path())?;
        let start = now.state.header.origin.commit.clone();
        self.store().write_pack(
            &[vec![start], now.extra_objects(), now.work_commits()].concat(),
            &mut pack,
        )?;
        pack.rewind()?;
        append(&mut archive, PACK, pack.metadata()?.len(), pack)?;
        Ok(archive.into_inner()?.finish()?.flush()?)
    }

    /// Opens an exported file, in a temporary folder.
    pub fn unpack(path: &Path) -> Result<Self> {
        let damaged = |error: anyhow::Error| {
            let message = format!(
                "{} is not a whole record of a run: {}",
                path.display(),
                error.root_cause()
            );
            UserError::input(message, "make one with `ralphbox export -o FILE`")
        };
        let file = std::fs::File::open(path).with_context(|| {
            UserError::input(
                format!("cannot read {}", path.display()),
                "name an exported file, or a run's id",
            )
        })?;
        Self::read(file).map_err(|error| match UserError::of(&error) {
            Some(problem) if problem.kind == UserErrorKind::Input => error,
            _ => damaged(error).into(),
        })
    }

    fn read(file: std::fs::File) -> Result<Self> {
        let unpacked = tempfile::tempdir()?;
        let mut archive = tar::Archive::new(GzDecoder::new(BufReader::new(file)));
        let mut total = 0;
        for folder in ["logs", "exchanges", "store.git"] {
            fs_err::create_dir(unpacked.path().join(folder))?;
        }
        // Raw entries: the library would read a long name into memory, whatever its length.
        for (index, entry) in archive.entries()?.raw(true).enumerate() {
            let mut entry = entry?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            total = entry.size().saturating_add(total);
            ensure!(
                total <= MAX_BYTES && index < MAX_ENTRIES,
                "it unpacks to over 8 GiB or 100,000 files"
            );
            ensure!(
                name == PACK || entry.size() <= MAX_JOURNAL_BYTES,
                "its {name} is over 512 MiB"
            );
            if index == 0 {
                ensure!(name == VERSION_ENTRY, "it does not begin as one");
                refuse_newer(io::read_to_string(entry.take(16))?.trim().parse()?)?;
            } else if name == PACK || is_part(&name) {
                io::copy(&mut entry, &mut fs_err::File::create(unpacked.path().join(name))?)?;
            } else {
                bail!("it holds `{name}`");
            }
        }
        // The checksum comes last.
        io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink())?;
        let mut recording = Self::of_run(RunFolder::at(unpacked.path(), RunId::generate()))?;
        let start = &recording.state.header;
        ensure!(RunId::parse(start.run.as_str()).is_some(), "its run has no valid id");
        let mut pack = fs_err::File::open(unpacked.path().join(PACK))?;
        Store::create_for(&recording.folder, &start.origin.commit)?.add_pack(&mut pack)?;
        recording.unpacked = Some(unpacked);
        Ok(recording)
    }
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &str,
    size: u64,
    content: impl Read,
) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o600);
    header.set_size(size);
    archive.append_data(&mut header, name, content.take(size))
}

fn refuse_newer(version: u32) -> Result<()> {
    ensure!(
        version <= VERSION,
        UserError::input(
            format!("this record has format {version}"),
            "open it with a newer ralphbox"
        )
    );
    Ok(())
}
