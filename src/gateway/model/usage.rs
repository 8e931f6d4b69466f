//! Reads token counts from replies, and estimates them where there are none.

use std::time::Duration;

use serde_json::Value;

use super::api::{Dialect, Route};

/// Code runs to about three or four bytes a token, so this errs on the dear side.
const BYTES_PER_TOKEN: u64 = 3;
/// Faster than today's large models write. It accounts for reasoning that a reply does not show.
const TOKENS_PER_SECOND: f64 = 150.0;
const DEFAULT_MAX_OUTPUT: u64 = 128_000;
/// For a reply that was on its way when ralphbox was killed.
const LOST_REPLY_TOKENS: u64 = 4096;

/// `input` is what was neither read from the cache nor written to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_1h: u64,
    pub output: u64,
    pub searches: u64,
}

/// What a request can cost.
#[derive(Clone, Debug)]
pub struct Demand {
    /// `None` if the request is free.
    pub model: Option<String>,
    pub is_stream: bool,
    bytes: u64,
    max_output: u64,
}

impl Demand {
    pub fn for_free(&self) -> Self {
        Self { model: None, ..self.clone() }
    }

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
            model: route.generates.then(|| crate::text::clip(model, 100)),
            is_stream: route.streams || body["stream"] == true,
            bytes: bytes as u64,
            max_output: limit
                .unwrap_or(DEFAULT_MAX_OUTPUT)
                .saturating_mul(choices.unwrap_or(1).max(1))
                .min(1 << 32),
        }
    }

    /// No token is shorter than a byte.
    pub fn worst_case(&self) -> Usage {
        Usage { cache_write_1h: self.bytes, output: self.max_output, ..Usage::default() }
    }

    pub fn if_lost(&self) -> Usage {
        Usage {
            input: self.bytes / BYTES_PER_TOKEN,
            output: self.max_output.min(LOST_REPLY_TOKENS),
            ..Usage::default()
        }
    }
}

/// What a reply has said of its usage so far.
#[derive(Debug, Default)]
pub struct Tally {
    reported: Option<Usage>,
    /// Whether the final count has come.
    pub complete: bool,
    written_bytes: u64,
    queries: u64,
    pub model: Option<String>,
}

impl Tally {
    /// Takes one event of a stream, or a whole reply.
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
        let count =
            |path: &str| usage.pointer(path).and_then(Value::as_u64).unwrap_or(0).min(1 << 40);
        let split = |total: u64, cache_read: u64, cache_write: u64, output| Usage {
            input: total.saturating_sub(cache_read + cache_write),
            cache_read,
            cache_write,
            output,
            ..Usage::default()
        };
        let open_ai = |input: &str, output: &str| {
            let detail = |name| count(&format!("/{input}_details/{name}"));
            split(
                count(&format!("/{input}")),
                detail("cached_tokens"),
                detail("cache_write_tokens"),
                count(output),
            )
        };
        let before = self.reported.unwrap_or_default();
        let (usage, complete) = match dialect {
            // The counts are running totals, and the last event may leave some out.
            Dialect::Messages => {
                let cache_write_1h =
                    count("/cache_creation/ephemeral_1h_input_tokens").max(before.cache_write_1h);
                // What the server spends on compacting a conversation is listed apart.
                let count = |path: &str| {
                    let passes = usage["iterations"].as_array().into_iter().flatten();
                    let compactions = passes.filter(|pass| pass["type"] == "compaction");
                    let apart = compactions.filter_map(|pass| pass.pointer(path)?.as_u64());
                    count(path) + apart.fold(0, u64::saturating_add).min(1 << 40)
                };
                let usage = Usage {
                    input: count("/input_tokens").max(before.input),
                    cache_read: count("/cache_read_input_tokens").max(before.cache_read),
                    cache_write: count("/cache_creation_input_tokens")
                        .saturating_sub(cache_write_1h)
                        .max(before.cache_write),
                    cache_write_1h,
                    output: count("/output_tokens").max(before.output),
                    searches: count("/server_tool_use/web_search_requests").max(before.searches),
                };
                (usage, event["type"] != "message_start")
            }
            Dialect::Responses => {
                let items = reply["output"].as_array().into_iter().flatten();
                let searches =
                    items.filter(|item| item["type"] == "web_search_call").count() as u64;
                (
                    Usage { searches, ..open_ai("input_tokens", "/output_tokens") },
                    reply["status"] != "in_progress",
                )
            }
            Dialect::Chat => (open_ai("prompt_tokens", "/completion_tokens"), true),
            Dialect::Gemini => {
                let input = count("/promptTokenCount") + count("/toolUsePromptTokenCount");
                let output = count("/candidatesTokenCount") + count("/thoughtsTokenCount");
                let is_last = event["candidates"]
                    .get(0)
                    .is_none_or(|first| first.get("finishReason").is_some());
                (split(input, count("/cachedContentTokenCount"), 0, output), is_last)
            }
        };
        self.reported = Some(usage);
        self.complete |= complete;
    }

    /// Whether the reply has neither said nor counted anything.
    pub fn is_empty(&self) -> bool {
        self.reported.is_none() && self.written_bytes == 0
    }

    /// A reply that was cut off is billed for what the model had written, so it is estimated.
    pub fn total(&self, demand: &Demand, elapsed: Duration) -> Usage {
        let mut usage = self.reported.unwrap_or(Usage { output: 0, ..demand.if_lost() });
        usage.searches += self.queries;
        if !self.complete {
            let by_time = (elapsed.as_secs_f64() * TOKENS_PER_SECOND) as u64;
            usage.output = usage
                .output
                .max(by_time.max(self.written_bytes / BYTES_PER_TOKEN).min(demand.max_output));
        }
        usage
    }
}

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
        let mut tally = Tally::default();
        events.iter().for_each(|event| tally.observe(dialect, event));
        tally.total(
            &Demand { model: None, is_stream: true, bytes: 900, max_output: 5000 },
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
