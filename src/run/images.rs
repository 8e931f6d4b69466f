//! Settles which images a new run uses. It keeps those very ones until it ends.

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;

use super::crew;
use super::plan::Plan;
use crate::agent::Agent;
use crate::config::Settings;
use crate::image::{AGENT_LABEL, Base, Bundle, Image, Images, PLAIN, Source};
use crate::journal::event::{AgentImage, ServiceImage};
use crate::problem::Problem;
use crate::text::shell_word;

/// Fills in the agent if only the image can tell.
pub async fn for_agents(
    images: &Images<'_>,
    plan: &Plan,
    agents: &mut Vec<Agent>,
) -> Result<Vec<AgentImage>> {
    let settings = plan.settings();
    let known = plan.known_images.iter().map(|image| images.docker.inspect_image(&image.image_id));
    let has_known = try_join_all(known).await?.iter().all(Option::is_some);
    if has_known && !agents.is_empty() && plan.known_images.len() == agents.len() {
        let name = |(agent, image): (&Agent, &AgentImage)| AgentImage {
            agent: agent.name.clone(),
            ..image.clone()
        };
        return Ok(agents.iter().zip(&plan.known_images).map(name).collect());
    }
    if agents.is_empty() {
        let image = ensure(images, &source(settings, None, true)?, settings).await?;
        let name = image.info.labels.get(AGENT_LABEL).with_context(|| {
            Problem::input(
                format!("the image {} does not say which agent it holds", image.name),
                "add --agent NAME or --agent-command 'CMD'",
            )
        })?;
        agents.push(Agent::named(name)?);
        crew::vet(agents, settings, &plan.policy)?;
    }
    let mut found = Vec::new();
    for agent in &*agents {
        let image =
            ensure(images, &source(settings, Some(agent), found.is_empty())?, settings).await?;
        found.push(AgentImage {
            agent: agent.name.clone(),
            image: image.name,
            image_id: image.info.id,
        });
    }
    Ok(found)
}

pub async fn for_services(images: &Images<'_>, settings: &Settings) -> Result<Vec<ServiceImage>> {
    let mut found = Vec::new();
    for (name, service) in &settings.services {
        let info =
            ensure(images, &Source::Reference(service.image.to_string()), settings).await?.info;
        let own = || info.command.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ");
        let command = service.command.as_deref().map_or_else(own, str::to_owned);
        let folder = if info.folder.is_empty() { "/".into() } else { info.folder };
        found.push(ServiceImage { name: name.clone(), image_id: info.id, command, folder });
    }
    Ok(found)
}

/// Fails where `--locked` would stop a new run, and needs no engine.
pub fn vet_pins(settings: &Settings) -> Result<()> {
    if !settings.locked {
        return Ok(());
    }
    let services = settings.services.values().map(|one| Source::Reference(one.image.to_string()));
    let first = source(settings, crew::chosen(settings).unwrap_or_default().first(), true)?;
    [first].into_iter().chain(services).try_for_each(|source| vet_pin(&source))
}

async fn ensure(images: &Images<'_>, source: &Source, settings: &Settings) -> Result<Image> {
    if settings.locked {
        vet_pin(source)?;
    }
    images.ensure(source).await
}

fn vet_pin(source: &Source) -> Result<()> {
    let loose = match source {
        Source::Reference(reference) => {
            (!is_pinned(reference)).then(|| format!("{reference} is not pinned"))
        }
        Source::Layered { bundle, .. } => {
            Some(format!("the image for {} would be built here", bundle.name))
        }
    };
    if let Some(loose) = loose {
        bail!(Problem::input(
            format!("{loose}, which --locked refuses"),
            "name it as NAME@sha256:DIGEST or by its whole id, which `docker image inspect` shows"
        ));
    }
    Ok(())
}

/// By its digest, or by its whole id. Part of an id could also be a name.
pub fn is_pinned(reference: &str) -> bool {
    let (name, digest) = reference.rsplit_once("sha256:").unwrap_or(("", reference));
    (name.is_empty() || name.ends_with('@'))
        && digest.len() == 64
        && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `--image` is for the first agent, or for all if it is one of the user's own.
pub fn source(settings: &Settings, agent: Option<&Agent>, is_first: bool) -> Result<Source> {
    let named = settings.image.as_deref().filter(|image| *image != "auto");
    let bundle = match (named, named.map(Bundle::agent).transpose()?.flatten()) {
        (Some(reference), None) => return Ok(Source::Reference(reference.to_owned())),
        (_, Some(bundle)) if is_first => bundle,
        _ => agent
            .and_then(|agent| agent.bundle.clone())
            .or(Bundle::built_in(PLAIN))
            .context("no image is named")?,
    };
    Ok(Source::Layered { bundle, base: Base::of(settings) })
}
