//! Turns the errors of Docker's API into messages for the user.

use bollard::errors::Error;

use crate::error::UserError;

/// The HTTP status, if the engine answered at all.
pub fn status(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// The engine's own message, without bollard's wrapping.
pub fn cause(error: Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. }
        | Error::DockerStreamError { error: message } => message,
        other => anyhow::Error::new(other).root_cause().to_string(),
    }
}

/// Returns a converter for errors that happened while trying to do `action`.
pub fn engine_error(action: &'static str) -> impl Fn(Error) -> UserError {
    move |error| match status(&error) {
        Some(_) => UserError::environment(
            format!("the engine cannot {action}: {}", cause(error)),
            "check the image, the limits and the policy's runtime against `docker info`",
        ),
        None => UserError::environment(
            format!("lost the connection to the engine: {}", cause(error)),
            "check that Docker is still running",
        ),
    }
}
