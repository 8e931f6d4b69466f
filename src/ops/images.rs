//! Finds, pulls or builds the images of a new run. It keeps those very ones until it ends.

use anyhow::{Context, Result};
use futures::future::try_join_all;

use crate::agent::Agent;
use crate::config::Settings;
use crate::domain::{AgentImage, ServiceImage};
use crate::error::UserError;
use crate::image::{AGENT_LABEL, Image, ImageSource, Images};
use crate::spec::images::{require_pinned, source};
use crate::spec::{RunSpec, agents};
use crate::text::shell_quote;

/// Gets an image for each agent. If `agents` is empty, adds the one that the image's label names.
pub async fn for_agents(
    images: &Images<'_>,
    spec: &RunSpec,
    agents: &mut Vec<Agent>,
) -> Result<Vec<AgentImage>> {
    let settings = spec.settings();
    let known = spec.known_images.iter().map(|image| images.engine.inspect_image(&image.image_id));
    let has_known = try_join_all(known).await?.iter().all(Option::is_some);
    if has_known && !agents.is_empty() && spec.known_images.len() == agents.len() {
        let pairs = agents.iter().zip(&spec.known_images);
        return Ok(pairs
            .map(|(agent, image)| AgentImage { agent: agent.name.clone(), ..image.clone() })
            .collect());
    }
    if agents.is_empty() {
        let image = ensure(images, &source(settings, None, true)?, settings).await?;
        let name = image.info.labels.get(AGENT_LABEL).with_context(|| {
            UserError::input(
                format!("the image {} does not say which agent it holds", image.name),
                "add --agent NAME or --agent-command 'CMD'",
            )
        })?;
        agents.push(Agent::named(name)?);
        agents::validate(agents, settings, &spec.policy)?;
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

/// Gets each service's image, and the command and folder that it starts with.
pub async fn for_services(images: &Images<'_>, settings: &Settings) -> Result<Vec<ServiceImage>> {
    let mut found = Vec::new();
    for (name, service) in &settings.services {
        let info = ensure(images, &ImageSource::Reference(service.image.to_string()), settings)
            .await?
            .info;
        let command = match service.command.as_deref() {
            Some(command) => command.to_owned(),
            None => info.command.iter().map(|word| shell_quote(word)).collect::<Vec<_>>().join(" "),
        };
        let folder = if info.folder.is_empty() { "/".into() } else { info.folder };
        found.push(ServiceImage { name: name.clone(), image_id: info.id, command, folder });
    }
    Ok(found)
}

async fn ensure(images: &Images<'_>, source: &ImageSource, settings: &Settings) -> Result<Image> {
    if settings.locked {
        require_pinned(source)?;
    }
    images.ensure(source).await
}
