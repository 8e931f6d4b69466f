//! Adds files from memory to the tar archive of a build context.

use std::path::Path;

/// Adds an executable file. It has no time or owner, so the same content gives the same archive.
pub fn add_file(
    context: &mut tar::Builder<Vec<u8>>,
    name: impl AsRef<Path>,
    content: &[u8],
) -> std::io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o755);
    header.set_size(content.len() as u64);
    context.append_data(&mut header, name, content)
}
