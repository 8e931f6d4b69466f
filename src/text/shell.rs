//! Quotes and splits the words of shell commands.

/// Quotes text as one shell word. Plain text is left bare, since users read and paste the result.
pub fn shell_quote(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-:=@+,".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Splits shell text into words, roughly: well enough to find the files that it names.
pub fn shell_words(script: &str) -> impl Iterator<Item = &str> {
    let is_gap = |c: char| c.is_whitespace() || ";&|()`<\"'".contains(c);
    script.split(is_gap).filter(|word| !word.is_empty())
}
