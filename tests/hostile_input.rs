//! Everything that reads bytes from a sandbox, fed seeded random input. None may panic, and each
//! must keep its one guarantee.

use std::io::Read;
use std::path::Component;

use bstr::BString;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ralphbox::agent::{EventFormat, OutputParser};
use ralphbox::config::hosts::{Endpoint, HostPattern};
use ralphbox::git::path;
use ralphbox::guest::archive::{self, Mode};
use ralphbox::guest::protocol::{self, Output, Reply, ScanResult};
use ralphbox::text;

fn config() -> Config {
    Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Random runs of these pieces find more than random bytes do.
fn made_of(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    vec(proptest::sample::select(pieces), 0..10).prop_map(|pieces| pieces.concat())
}

fn archive_of(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = archive::Writer::new(&mut bytes);
    files.iter().for_each(|(path, content)| {
        writer.add_bytes(path.as_bytes(), Mode::Link, content).unwrap()
    });
    writer.finish().unwrap();
    bytes
}

fn read_archive(from: impl Read) -> std::io::Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    archive::read(from, |entry| {
        let mut content = Vec::new();
        entry.content.read_to_end(&mut content)?;
        files.push((BString::from(entry.path).to_string(), content));
        Ok(())
    })?;
    Ok(files)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_frame_never_yields_more_than_it_holds(length in prop_oneof![0..64_u32, any::<u32>()], body in vec(prop_oneof![0..4_u8, any::<u8>()], 0..64)) {
        let frame = [&length.to_be_bytes()[..], &body].concat();
        let scan = futures::executor::block_on(protocol::receive::<Reply<ScanResult>>(&mut &frame[..]));
        let output = futures::executor::block_on(protocol::receive::<Reply<Output>>(&mut &frame[..]));
        prop_assert!(length as usize <= body.len() || scan.is_err() && output.is_err());
        prop_assert!(scan.ok().and_then(Result::ok).is_none_or(|found| found.differences.len() <= body.len()));
    }

    #[test]
    fn an_archive_reads_back_and_a_cut_one_never_gives_half_a_file(
        files in vec(("[a-zé \n\"]{1,150}(/[a-z]{1,150})?", vec(any::<u8>(), 0..700)), 0..4),
        cut in any::<proptest::sample::Index>(),
    ) {
        let bytes = archive_of(&files);
        prop_assert_eq!(&read_archive(&bytes[..]).unwrap(), &files);
        if let Ok(start) = read_archive(&bytes[..cut.index(bytes.len())]) {
            prop_assert!(files.starts_with(&start));
        }
    }

    #[test]
    fn a_damaged_archive_yields_no_more_than_it_holds(damage in vec((0..2048_usize, any::<u8>()), 1..6)) {
        let mut bytes = archive_of(&[("long".repeat(40), vec![1; 600])]);
        damage.into_iter().for_each(|(place, byte)| bytes[place] = byte);
        prop_assert!(read_archive(&bytes[..]).unwrap_or_default().iter().all(|(_, content)| content.len() <= 600));
    }

    #[test]
    fn an_accepted_path_stays_in_the_tree_and_out_of_git(name in made_of(&["/", ".", "..", "git", "GIT", "a", " ", "\\", "\0", "\u{200c}", "~1"])) {
        if path::violation(name.as_bytes()).is_none() {
            let parts: Vec<Component> = std::path::Path::new(&name).components().collect();
            prop_assert_eq!(parts.len(), name.split('/').count());
            prop_assert!(parts.iter().all(|part| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git"))));
        }
    }

    #[test]
    fn the_host_that_matches_is_the_host_that_is_dialled(
        name in made_of(&["good.test", "evil", ".", "@", "\0", "%2e", "/", "#", ":", "443", "。", "A", " ", "[", "]", "\\"]),
    ) {
        if let Ok(to) = name.parse::<Endpoint>() {
            let url: url::Url = format!("https://{to}").parse().unwrap();
            prop_assert_eq!(Endpoint::of_url(&url), Some(to.clone()));
            let matches = "*.good.test".parse::<HostPattern>().unwrap().opens(&to);
            prop_assert_eq!(matches, url.host_str().unwrap().ends_with(".good.test") && [80, 443].contains(&to.port));
        }
    }

    #[test]
    fn only_a_whole_final_event_ends_an_agent(
        line in made_of(&["{", "}", "[", "]", ",", ":", "\"type\"", "\"assistant\"", "\"message\"", "\"content\"", "\"item\"", "null", "1", "\n", "\u{0}"]),
    ) {
        for format in [EventFormat::Claude, EventFormat::Codex, EventFormat::Gemini, EventFormat::Kiro, EventFormat::Opencode] {
            let mut listener = OutputParser::new(format);
            listener.on_output(line.as_bytes(), &mut |_, _| {});
            prop_assert!(!listener.has_ended && listener.report().message.is_empty());
        }
    }

    #[test]
    fn defused_text_holds_no_control_and_no_command(
        hostile in made_of(&["\x1b", "\r", "\n", "\u{9b}", "\u{202e}", ":", "::", "#", "##", "[", " ", "\t", "\u{a0}", "vso", "a"]),
    ) {
        let safe = text::sanitize(&hostile);
        prop_assert!(safe.chars().all(|c| "\n\t".contains(c) || !c.is_control() && !text::is_invisible(c)));
        prop_assert!(!safe.contains("##[") && !safe.contains("##vso[") && !safe.lines().any(|line| line.trim_start().starts_with("::")));
    }
}

#[test]
fn an_endless_name_in_an_archive_is_refused_unread() {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(1 << 32);
    header.set_cksum();
    let error = read_archive(header.as_bytes().chain(std::io::repeat(b'a'))).unwrap_err();
    assert!(error.to_string().contains("too large"), "{error}");
}
