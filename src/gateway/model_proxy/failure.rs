//! Reads a provider's error reply: what kind of failure it is, and how long to wait.

use std::time::{Duration, SystemTime};

use hyper::{HeaderMap, StatusCode};
use serde_json::Value;

use crate::text;

const NO_CREDIT_CODES: [&str; 7] = [
    "billing_error",
    "insufficient_quota",
    "credit_balance_exhausted",
    "enforced_spend_limit_reached",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
];
/// Messages that mean an empty account. Anthropic gives them the status of a malformed request, and
/// Google that of a rate limit.
const NO_CREDIT_MESSAGES: [&str; 4] = [
    "Your credit balance is too low",
    "You have reached your specified",
    "Your prepayment credits are depleted",
    "Your project has exceeded its monthly spending cap",
];
/// The wait when the day's quota is used up. Google names a wait of seconds even then.
const DAILY_QUOTA_WAIT: Duration = Duration::from_secs(3600);
const MIN_WAIT: Duration = Duration::from_millis(250);

/// Why the provider did not serve a request.
#[derive(Debug)]
pub enum Failure {
    BadKey(String),
    NoCredit(String),
    /// The account's plan allows no request at all for this model.
    NoQuota(String),
    /// A rate limit, an outage or a stall.
    Busy {
        reason: String,
        retry_after: Option<Duration>,
    },
    Unreachable {
        /// Whether the request certainly did not reach the provider.
        never_sent: bool,
        error: anyhow::Error,
    },
}

impl Failure {
    /// Classifies an error response. `None` for an error in the request itself, which the agent
    /// must handle.
    pub fn of(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Option<Self> {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        Self::of_error(status, headers, &body.get(0).unwrap_or(&body)["error"])
    }

    /// Classifies the `error` object of a response or of an event. An empty account can also be
    /// reported in the middle of a reply.
    pub fn of_error(status: StatusCode, headers: &HeaderMap, error: &Value) -> Option<Self> {
        let codes = [&error["type"], &error["code"], &error["details"]["error_code"]];
        let codes: Vec<&str> = codes
            .into_iter()
            .chain(details(error).map(|detail| &detail["reason"]))
            .filter_map(Value::as_str)
            .collect();
        let message = error["message"].as_str().unwrap_or_default();
        let detail = text::clip(format!("{} {message}", status.as_u16()).trim_end(), 200);

        let no_credit = codes.iter().any(|code| NO_CREDIT_CODES.contains(code))
            || NO_CREDIT_MESSAGES.iter().any(|start| message.starts_with(start));
        match status.as_u16() {
            _ if no_credit => Some(Self::NoCredit(detail)),
            402 => Some(Self::NoCredit(detail)),
            // No key or wait fixes these, but the agent may try another model or a shorter request.
            403 if codes.contains(&"model_not_found") => None,
            429 if message.starts_with("Request too large") => None,
            429 if has_no_quota(message) => Some(Self::NoQuota(detail)),
            401 | 403 => Some(Self::BadKey(detail)),
            400 if codes.contains(&"API_KEY_INVALID") => Some(Self::BadKey(detail)),
            code @ (408 | 429 | 500 | 502..) => {
                let state = if code == 429 { "is limiting the rate" } else { "is in trouble" };
                let retry_after = requested_wait(headers, error);
                Some(Self::Busy { reason: format!("the provider {state} ({detail})"), retry_after })
            }
            _ => None,
        }
    }
}

/// The entries of Google's `details` list.
fn details(error: &Value) -> impl Iterator<Item = &Value> {
    error["details"].as_array().into_iter().flatten()
}

/// How long a busy provider asks the client to wait.
fn requested_wait(headers: &HeaderMap, error: &Value) -> Option<Duration> {
    let wait = wait_in_headers(headers).or_else(|| wait_in_details(error));
    if is_daily_quota(error) {
        return Some(wait.unwrap_or_default().max(DAILY_QUOTA_WAIT));
    }
    Some(wait?.max(MIN_WAIT))
}

fn wait_in_details(error: &Value) -> Option<Duration> {
    let delay = details(error).find_map(|detail| detail["retryDelay"].as_str())?;
    humantime::parse_duration(delay).ok()
}

fn is_daily_quota(error: &Value) -> bool {
    let mut quotas = details(error).filter_map(|detail| detail["violations"].as_array()).flatten();
    quotas.any(|quota| quota["quotaId"].as_str().is_some_and(|id| id.contains("PerDay")))
}

/// Whether the message names a quota of zero. Google reports that as a rate limit, with a wait.
fn has_no_quota(message: &str) -> bool {
    let is_zero = |rest: &str| {
        let number = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next();
        number.is_some_and(|number| number.trim_end_matches('.').parse() == Ok(0.0))
    };
    message.split("limit: ").skip(1).any(is_zero)
}

/// The wait that an error's message names, as in "Please try again in 11.054s."
pub fn wait_named_in(error: &Value) -> Option<Duration> {
    let (_, rest) = error["message"].as_str()?.split_once("try again in ")?;
    humantime::parse_duration(rest.split(' ').next()?.trim_end_matches('.')).ok()
}

/// Whether an error in the middle of a reply is an outage or a rate limit, and so worth a retry.
/// Google's error has a status code where the others have a word.
pub fn is_transient(error: &Value) -> bool {
    let kind = error["code"].as_str().or(error["type"].as_str()).unwrap_or_default();
    ["overloaded", "api_error", "server_", "rate_limit", "slow_down"]
        .iter()
        .any(|word| kind.contains(word))
        || matches!(error["code"].as_u64(), Some(429 | 500 | 502..600))
}

fn wait_in_headers(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |name, scale: f64| {
        Duration::try_from_secs_f64((header(name)?.parse::<f64>().ok()? * scale).min(1e9)).ok()
    };
    let until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
    // Each reset header is there whichever limit was hit, so only one with nothing left counts.
    let reset = headers
        .iter()
        .filter(|(name, left)| name.as_str().contains("remaining") && *left == "0")
        .filter_map(|(name, _)| {
            let reset = header(&name.as_str().replace("remaining", "reset"))?;
            humantime::parse_rfc3339(reset)
                .map(until)
                .ok()
                .or(humantime::parse_duration(reset).ok())
        });
    let retry_date = || httpdate::parse_http_date(header("retry-after")?).ok().map(until);
    seconds("retry-after-ms", 1e-3)
        .or_else(|| seconds("retry-after", 1.0))
        .or_else(retry_date)
        .or_else(|| reset.max())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(status: u16, headers: &[(&'static str, &str)], error: Value) -> Option<Failure> {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        Failure::of(
            StatusCode::from_u16(status).unwrap(),
            &headers,
            json!({"error": error}).to_string().as_bytes(),
        )
    }

    fn wait(headers: &[(&'static str, &str)], error: Value) -> Option<u64> {
        let Some(Failure::Busy { retry_after, .. }) = read(429, headers, error) else {
            panic!("not busy")
        };
        retry_after.map(|wait| wait.as_secs_f64().round() as u64)
    }

    #[test]
    fn each_providers_way_of_naming_the_wait_is_honoured() {
        assert_eq!(wait(&[("retry-after", "7")], json!({})), Some(7));
        assert_eq!(wait(&[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")], json!({})), Some(0));
        assert_eq!(wait(&[], json!({"details": [{"retryDelay": "13s"}]})), Some(13));
        let daily =
            json!({"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]});
        assert_eq!(wait(&[], json!({"details": [daily, {"retryDelay": "13s"}]})), Some(3600));
        let limits = [
            ("x-ratelimit-remaining-tokens", "0"),
            ("x-ratelimit-reset-tokens", "6m0s"),
            ("x-ratelimit-remaining-requests", "5"),
            ("x-ratelimit-reset-requests", "9h"),
        ];
        assert_eq!(wait(&limits, json!({})), Some(360));
        assert_eq!(wait(&[("retry-after", "-1")], json!({})), None);
    }

    #[test]
    fn an_empty_account_is_not_a_rate_limit() {
        for (status, error) in [
            (429, json!({"type": "insufficient_quota"})),
            (429, json!({"details": {"error_code": "enforced_spend_limit_reached"}})),
            (400, json!({"message": "Your credit balance is too low to access the API"})),
            (402, json!({})),
            (429, json!({"message": "Your prepayment credits are depleted."})),
            (200, json!({"code": "insufficient_quota"})),
        ] {
            assert!(matches!(read(status, &[], error), Some(Failure::NoCredit(_))));
        }
    }

    #[test]
    fn a_quota_of_zero_is_final() {
        let quota =
            |limit| json!({"message": format!("Quota exceeded for metric: a, limit: {limit}")});
        for zero in ["0, model: b", "0", "0. Please retry.", "0.0"] {
            assert!(matches!(read(429, &[], quota(zero)), Some(Failure::NoQuota(_))), "{zero}");
        }
        for more in ["50, model: b", "0.5, model: b", "0.05.", "none"] {
            assert!(matches!(read(429, &[], quota(more)), Some(Failure::Busy { .. })), "{more}");
        }
    }

    #[test]
    fn an_outage_in_the_middle_of_a_reply_is_told_from_a_bad_request() {
        assert!(is_transient(&json!({"type": "overloaded_error"})));
        assert!(is_transient(&json!({"code": 503, "status": "UNAVAILABLE"})));
        assert!(!is_transient(&json!({"code": 400, "status": "INVALID_ARGUMENT"})));
        assert!(!is_transient(&json!({"code": "context_length_exceeded"})));
    }

    #[test]
    fn a_bad_key_is_told_from_a_bad_request() {
        assert!(read(403, &[], json!({"code": "model_not_found"})).is_none());
        assert!(read(429, &[], json!({"message": "Request too large for gpt-5"})).is_none());
        assert!(matches!(
            read(400, &[], json!({"details": [{"reason": "API_KEY_INVALID"}]})),
            Some(Failure::BadKey(_))
        ));
        assert!(
            read(400, &[], json!({"message": "no tool `Your credit balance is too low`"}))
                .is_none()
        );
    }
}
