//! Reads token counts from replies, and estimates them where there are none.

use std::time::Duration;

use serde_json::Value;

use super::api::{Dialect, Route};

/// Code runs to about three or four bytes a token, so this errs on the expensive side.
const BYTES_PER_TOKEN: u64 = 3;
/// The assumed speed of a reply that was cut off, which is faster than today's large models write.
/// It accounts for reasoning that a reply does not show.
const TOKENS_PER_SECOND: f64 = 150.0;
const DEFAULT_MAX_OUTPUT: u64 = 128_000;
/// The assumed output of a reply that was under way when ralphbox was killed.
const LOST_REPLY_TOKENS: u64 = 4096;
/// Reported counts are capped at this, so that their sums cannot overflow.
const MAX_COUNT: u64 = 1 << 40;

/// The tokens and searches of one exchange. `input` is what was neither read from the cache nor
/// written to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_1h: u64,
    pub output: u64,
    pub searches: u64,
}

/// What is known of the cost of a request before it is sent.
#[derive(Clone, Debug)]
pub struct RequestEstimate {
    /// `None` if the request is free.
    pub model: Option<String>,
    pub is_stream: bool,
    bytes: u64,
    max_output: u64,
}

impl RequestEstimate {
    /// The same request, free of charge.
    pub fn without_cost(&self) -> Self {
        Self { model: None, ..self.clone() }
    }

    /// Estimates a request from its route, its body and the size of that body.
    pub fn of(route: &Route, body: &Value, bytes: usize) -> Self {
        let number =
            |paths: &[&str]| paths.iter().filter_map(|path| body.pointer(path)?.as_u64()).max();
        let limit = number(match route.dialect {
            Dialect::Messages => &["/max_tokens"],
            Dialect::Responses => &["/max_output_tokens"],
            Dialect::Chat => &["/max_completion_tokens", "/max_tokens"],
            Dialect::Gemini => &["/generationConfig/maxOutputTokens"],
        });
        let choices = number(&[
            "/n",
            "/generationConfig/candidateCount",
            "/generation_config/candidate_count",
        ]);
        let model = route.model.as_deref().or(body["model"].as_str()).unwrap_or_default();
        Self {
            model: if route.generates { Some(crate::text::clip(model, 100)) } else { None },
            is_stream: route.streams || body["stream"] == true,
            bytes: bytes as u64,
            max_output: limit
                .unwrap_or(DEFAULT_MAX_OUTPUT)
                .saturating_mul(choices.unwrap_or(1).max(1))
                .min(1 << 32),
        }
    }

    /// The most that the request can use. No token is shorter than a byte.
    pub fn worst_case(&self) -> Usage {
        Usage { cache_write_1h: self.bytes, output: self.max_output, ..Usage::default() }
    }

    /// The usage to assume if the reply is never seen.
    pub fn if_lost(&self) -> Usage {
        Usage {
            input: self.bytes / BYTES_PER_TOKEN,
            output: self.max_output.min(LOST_REPLY_TOKENS),
            ..Usage::default()
        }
    }
}

/// Collects a reply's usage from its events.
#[derive(Debug, Default)]
pub struct UsageCounter {
    reported: Option<Usage>,
    /// Whether the final count has come.
    pub is_complete: bool,
    /// The size of the output so far.
    written_bytes: u64,
    /// The number of Google searches.
    queries: u64,
    pub model: Option<String>,
}

impl UsageCounter {
    /// Counts one event of a stream, or a whole reply.
    pub fn observe(&mut self, dialect: Dialect, event: &Value) {
        let reply = ["message", "response"]
            .iter()
            .find_map(|key| event.get(key).filter(|inner| inner.is_object()))
            .unwrap_or(event);
        if let Some(model) = reply["model"].as_str().or(reply["modelVersion"].as_str()) {
            self.model = Some(model.to_owned());
        }
        self.written_bytes += ["delta", "choices", "candidates", "content"]
            .iter()
            .map(|key| text_bytes(&event[key]))
            .sum::<u64>();

        // Google bills each query, and may list them in a chunk that has no counts.
        let queries =
            event["candidates"].as_array().into_iter().flatten().filter_map(|candidate| {
                candidate["groundingMetadata"]["webSearchQueries"].as_array()
            });
        self.queries = self.queries.max(queries.map(|list| list.len() as u64).sum());

        let usage = &reply[if dialect == Dialect::Gemini { "usageMetadata" } else { "usage" }];
        if !usage.is_object() {
            return;
        }
        self.reported = Some(match dialect {
            Dialect::Messages => messages_usage(usage, self.reported.unwrap_or_default()),
            Dialect::Responses => {
                let items = reply["output"].as_array().into_iter().flatten();
                let searches =
                    items.filter(|item| item["type"] == "web_search_call").count() as u64;
                Usage { searches, ..openai_usage(usage, "input_tokens", "output_tokens") }
            }
            Dialect::Chat => openai_usage(usage, "prompt_tokens", "completion_tokens"),
            Dialect::Gemini => gemini_usage(usage),
        });
        self.is_complete |= match dialect {
            Dialect::Messages => event["type"] != "message_start",
            Dialect::Responses => reply["status"] != "in_progress",
            Dialect::Chat => true,
            Dialect::Gemini => {
                event["candidates"].get(0).is_none_or(|first| first.get("finishReason").is_some())
            }
        };
    }

    /// Whether the reply has had neither output nor token counts.
    pub fn is_empty(&self) -> bool {
        self.reported.is_none() && self.written_bytes == 0
    }

    /// The usage to charge. A reply that was cut off is billed for what the model had written, so
    /// its output is estimated.
    pub fn total(&self, estimate: &RequestEstimate, elapsed: Duration) -> Usage {
        let mut usage = self.reported.unwrap_or(Usage { output: 0, ..estimate.if_lost() });
        usage.searches += self.queries;
        if !self.is_complete {
            let by_time = (elapsed.as_secs_f64() * TOKENS_PER_SECOND) as u64;
            let by_size = self.written_bytes / BYTES_PER_TOKEN;
            let estimated = by_time.max(by_size).min(estimate.max_output);
            usage.output = usage.output.max(estimated);
        }
        usage
    }
}

/// The number at a JSON pointer, or 0.
fn count_at(usage: &Value, path: &str) -> u64 {
    usage.pointer(path).and_then(Value::as_u64).unwrap_or(0).min(MAX_COUNT)
}

/// Reads Anthropic's counts. They are running totals, and the last event may leave some out, so
/// none falls below what it was `before`.
fn messages_usage(usage: &Value, before: Usage) -> Usage {
    // What the server spends on compacting a conversation is listed separately.
    let count = |path: &str| {
        let passes = usage["iterations"].as_array().into_iter().flatten();
        let compactions = passes.filter(|pass| pass["type"] == "compaction");
        let extra = compactions.filter_map(|pass| pass.pointer(path)?.as_u64());
        count_at(usage, path) + extra.fold(0, u64::saturating_add).min(MAX_COUNT)
    };
    let cache_write_1h =
        count_at(usage, "/cache_creation/ephemeral_1h_input_tokens").max(before.cache_write_1h);
    Usage {
        input: count("/input_tokens").max(before.input),
        cache_read: count("/cache_read_input_tokens").max(before.cache_read),
        cache_write: count("/cache_creation_input_tokens")
            .saturating_sub(cache_write_1h)
            .max(before.cache_write),
        cache_write_1h,
        output: count("/output_tokens").max(before.output),
        searches: count("/server_tool_use/web_search_requests").max(before.searches),
    }
}

/// Reads OpenAI's counts, whose input includes the cached tokens. Its two APIs use different keys.
fn openai_usage(usage: &Value, input_key: &str, output_key: &str) -> Usage {
    let cache_read = count_at(usage, &format!("/{input_key}_details/cached_tokens"));
    let cache_write = count_at(usage, &format!("/{input_key}_details/cache_write_tokens"));
    Usage {
        input: count_at(usage, &format!("/{input_key}")).saturating_sub(cache_read + cache_write),
        cache_read,
        cache_write,
        output: count_at(usage, &format!("/{output_key}")),
        ..Usage::default()
    }
}

/// Reads Google's counts, whose input includes the cached tokens.
fn gemini_usage(usage: &Value) -> Usage {
    let input = count_at(usage, "/promptTokenCount") + count_at(usage, "/toolUsePromptTokenCount");
    let cache_read = count_at(usage, "/cachedContentTokenCount");
    Usage {
        input: input.saturating_sub(cache_read),
        cache_read,
        output: count_at(usage, "/candidatesTokenCount") + count_at(usage, "/thoughtsTokenCount"),
        ..Usage::default()
    }
}

/// The total length of the strings in a value, apart from those under `type`.
pub fn text_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, _)| *key != "type")
            .map(|(_, value)| text_bytes(value))
            .sum(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn total(dialect: Dialect, events: &[Value]) -> Usage {
        let mut counter = UsageCounter::default();
        events.iter().for_each(|event| counter.observe(dialect, event));
        counter.total(
            &RequestEstimate { model: None, is_stream: true, bytes: 900, max_output: 5000 },
            Duration::ZERO,
        )
    }

    #[test]
    fn a_compaction_on_the_server_is_charged_too() {
        let passes = json!([
            {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3000},
            {"type": "message", "input_tokens": 20_000, "output_tokens": 50},
        ]);
        let reply =
            json!({"usage": {"input_tokens": 20_000, "output_tokens": 50, "iterations": passes}});
        assert_eq!(
            total(Dialect::Messages, &[reply]),
            Usage { input: 200_000, output: 3050, ..Usage::default() }
        );
    }

    #[test]
    fn each_dialects_cache_counts_are_kept_apart_from_fresh_input() {
        let expected = Usage { input: 700, cache_read: 300, output: 50, ..Usage::default() };
        let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 700, "cache_read_input_tokens": 300, "output_tokens": 1}}});
        assert_eq!(
            total(
                Dialect::Messages,
                &[start, json!({"type": "message_delta", "usage": {"output_tokens": 50}})]
            ),
            expected
        );
        let usage = json!({"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 300}, "output_tokens": 50});
        assert_eq!(total(Dialect::Responses, &[json!({"response": {"usage": usage}})]), expected);
        let usage = json!({"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 300}, "completion_tokens": 50});
        assert_eq!(total(Dialect::Chat, &[json!({"usage": usage})]), expected);
        let usage = json!({"promptTokenCount": 1000, "cachedContentTokenCount": 300, "candidatesTokenCount": 20, "thoughtsTokenCount": 30});
        assert_eq!(total(Dialect::Gemini, &[json!({"usageMetadata": usage})]), expected);
    }

    #[test]
    fn each_google_search_is_counted_once() {
        let grounded =
            json!({"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]});
        let last = json!({"usageMetadata": {"promptTokenCount": 1}});
        assert_eq!(total(Dialect::Gemini, &[grounded.clone(), grounded, last]).searches, 2);
    }

    #[test]
    fn a_reply_that_is_cut_off_is_charged_for_what_it_wrote() {
        let delta = json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "x".repeat(3000)}});
        assert_eq!(
            total(Dialect::Messages, &[delta]),
            Usage { input: 300, output: 1000, ..Usage::default() }
        );
    }
}
