//! `ralphbox image`.

use anyhow::Result;
use clap::ArgMatches;

use super::shared_args::{Flags, Subset};
use crate::agent::Agent;
use crate::config::KeySet;
use crate::config::units::Size;
use crate::gateway::Roots;
use crate::image::{BUILT_LABEL, Base, Bundle, ImageSource, Images, PLAIN};
use crate::sandbox::{self, ImageProgress, ImageStore};
use crate::view::{self, Line, Terminal};

/// Build, pull and list images
#[derive(clap::Subcommand)]
pub enum Command {
    /// Build an agent's image unless it is up to date, and print its name
    Build {
        /// An agent, or `plain` for the image that an --agent-command gets
        #[arg(value_name = "AGENT")]
        name: String,
        #[command(flatten)]
        flags: Flags<Building>,
    },
    /// Pull an image, with the credentials of `docker login`
    Pull { reference: String },
    /// List the agents, and the images that have been built for them
    List,
}

pub struct Building;

impl Subset for Building {
    const KEYS: KeySet = KeySet::Image;
}

pub async fn execute(command: Command, matches: &ArgMatches, terminal: &Terminal) -> Result<()> {
    let engine = &*sandbox::connect().await?;
    let progress = &|progress: ImageProgress| terminal.image_progress(progress);
    let image = match command {
        Command::List => return list(engine).await,
        Command::Pull { reference } => {
            Images { engine, ca_bundle: "", build_network: None, progress }.pull(&reference).await?
        }
        Command::Build { name, flags } => {
            let settings = flags.settings(matches)?.settings;
            let bundle = match Bundle::built_in(PLAIN) {
                Some(plain) if name == PLAIN => Some(plain),
                _ => Agent::named(&name)?.bundle,
            };
            let Some(bundle) = bundle else { anyhow::bail!("{name} has no image") };
            let ca_bundle = &Roots::load(settings.ca_bundle.as_deref())?.pem();
            let images = Images {
                engine,
                ca_bundle,
                build_network: settings.build_network.as_deref(),
                progress,
            };
            images.ensure(&ImageSource::Layered { bundle, base: Base::of(&settings) }).await?
        }
    };
    terminal.clear_status();
    view::print(&[Line::plain(image.name)])
}

async fn list(engine: &dyn ImageStore) -> Result<()> {
    let built = engine.images_labelled(BUILT_LABEL).await?;
    let agent_of = |tag: &str| Some(tag.strip_prefix("ralphbox-")?.split_once(':')?.0.to_owned());
    let mut rows: Vec<_> = built
        .into_iter()
        .filter_map(|(tag, bytes)| Some([agent_of(&tag)?, tag, Size(bytes).rounded()]))
        .collect();
    for agent in Bundle::built_in_agents() {
        if !rows.iter().any(|[name, ..]| name == agent) {
            rows.push([agent.into(), "not built yet".into(), String::new()]);
        }
    }
    rows.sort();
    rows.insert(0, ["AGENT", "IMAGE", "SIZE"].map(String::from));
    view::print_table(&rows)
}
