//! A model that follows a script, in the Anthropic, OpenAI and Gemini formats.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use hyper::Response;
use serde_json::{Value, json};

use super::server::{Chunks, Mute, Seen, Server, whole};

/// Each reply reports this usage.
pub const FRESH_TOKENS: u64 = 1000;
pub const CACHED_TOKENS: u64 = 300;
pub const OUTPUT_TOKENS: u64 = 50;

pub struct Model(Server);

impl Model {
    /// The script has one step for each request, and its last step repeats. A step has:
    ///
    /// - `text`, and `tool` with `input`: what the model says and calls
    /// - `calls`, each with `name` and `input`: several calls at once, in the Anthropic format
    /// - `status`, `headers` and `error`: an error reply
    /// - `raw`, with `headers`: a body that is sent as it is, with status 200
    /// - `resets_in_s`: when a subscription's limit ends, counted from the reply
    /// - `pause_ms`: a pause before the events that end the reply
    /// - `cut`: the connection drops in place of those events
    /// - `drip`, with `every_ms`: text that is sent in place of those events, again and again
    /// - `mute`: not even the headers are sent
    pub fn start(script: Value) -> Self {
        Self(Server::start(None, Self::script(script)))
    }

    /// `choose` gives the step for a request's body.
    pub fn choosing(choose: impl Fn(&Value) -> Value + Send + Sync + 'static) -> Self {
        let requests = AtomicUsize::new(0);
        Self(Server::start(None, move |request| {
            let step = choose(&serde_json::from_slice(&request.body).unwrap());
            reply(request, &step, requests.fetch_add(1, Ordering::Relaxed))
        }))
    }

    pub fn script(script: Value) -> impl Fn(&Seen) -> Response<Chunks> + Send + Sync {
        let requests = AtomicUsize::new(0);
        move |request| {
            if request.method != "POST" || request.target.contains("count_tokens") {
                return whole(r#"{"input_tokens": 100}"#);
            }
            let (steps, number) =
                (script.as_array().unwrap(), requests.fetch_add(1, Ordering::Relaxed));
            reply(request, &steps[number.min(steps.len() - 1)], number)
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.0.port)
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.0.seen()
    }

    pub fn bodies(&self) -> Vec<Value> {
        self.requests()
            .iter()
            .map(|request| serde_json::from_slice(&request.body).unwrap())
            .collect()
    }
}

/// Writes a script, which has a list of steps for each turn, as the exchanges that `--replies` takes.
pub fn write_exchanges(turns: &Value, folder: &Path) {
    std::fs::create_dir_all(folder).unwrap();
    for (steps, turn) in turns.as_array().unwrap().iter().zip(1..) {
        let line = |(number, step)| {
            let (_, opening, closing) =
                messages(step, &json!("scripted"), &format!("id{turn}_{number}"));
            let reply: String = opening.iter().chain(&closing).map(encode).collect();
            let exchange = json!({"path": "/v1/messages", "status": 200, "content_type": "text/event-stream", "reply": reply});
            format!("{}\n", json!({"exchange": exchange}))
        };
        let lines: String = steps.as_array().unwrap().iter().enumerate().map(line).collect();
        std::fs::write(folder.join(format!("{turn}.jsonl")), lines).unwrap();
    }
}

fn encode(event: &Value) -> String {
    event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default()
        + &format!("data: {event}\n\n")
}

fn reply(request: &Seen, step: &Value, number: usize) -> Response<Chunks> {
    let mut response = Response::builder();
    for (name, value) in step["headers"].as_object().into_iter().flatten() {
        response = response.header(name, value.as_str().unwrap());
    }
    if let Some(seconds) = step["resets_in_s"].as_u64() {
        let reset = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + seconds;
        response = response.header("anthropic-ratelimit-unified-reset", reset);
    }
    if step["mute"] == true {
        return response.extension(Mute).body(whole("").into_body()).unwrap();
    }
    if let Some(body) = step["raw"].as_str() {
        return response.body(whole(body.to_owned()).into_body()).unwrap();
    }
    if let Some(status) = step["status"].as_u64() {
        let body = json!({"type": "error", "error": step.get("error").unwrap_or(&json!({"message": "scripted"}))});
        return response.status(status as u16).body(whole(body.to_string()).into_body()).unwrap();
    }
    let body: Value = serde_json::from_slice(&request.body).unwrap();
    let format = match request.target.split('?').next().unwrap() {
        "/v1/messages" => messages,
        "/v1/responses" => responses,
        "/v1/chat/completions" => chat,
        _ => gemini,
    };
    let (plain, opening, closing) = format(step, &body["model"], &format!("id{number}"));
    let is_stream = body["stream"] == true || request.target.contains("alt=sse");
    let (kind, first, last) = match is_stream {
        true => (
            "text/event-stream",
            opening.iter().map(encode).collect(),
            closing.iter().map(encode).collect(),
        ),
        false => ("application/json", " ".to_owned(), plain.to_string()),
    };
    let (pause, is_cut) =
        (Duration::from_millis(step["pause_ms"].as_u64().unwrap_or(5)), step["cut"] == true);
    let last = futures::stream::once(async move {
        tokio::time::sleep(pause).await;
        if is_cut { Err(std::io::ErrorKind::ConnectionReset.into()) } else { Ok(last.into()) }
    });
    let last = match step["drip"].as_str() {
        Some(text) => drip(text, Duration::from_millis(step["every_ms"].as_u64().unwrap())),
        None => last.boxed(),
    };
    response
        .header("content-type", kind)
        .body(whole(first).into_body().chain(last).boxed())
        .unwrap()
}

fn drip(text: &str, interval: Duration) -> Chunks {
    let drops = futures::stream::repeat(text.to_owned()).then(move |text| async move {
        tokio::time::sleep(interval).await;
        Ok(text.into())
    });
    drops.boxed()
}

/// A reply as one object, and as the events that open and that close a stream.
type Forms = (Value, Vec<Value>, Vec<Value>);

fn messages(step: &Value, model: &Value, id: &str) -> Forms {
    let text = step.get("text").map(|text| json!({"type": "text", "text": text}));
    let call = step.get("tool").map(|name| json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": step["input"]}));
    let more = step["calls"].as_array().into_iter().flatten().enumerate().map(|(index, call)| json!({"type": "tool_use", "id": format!("toolu_{id}_{index}"), "name": call["name"], "input": call["input"]}));
    let calls: Vec<Value> = call.into_iter().chain(more).collect();
    let stop_reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
    let blocks: Vec<Value> = text.into_iter().chain(calls).collect();
    let message = |content: &[Value], output_tokens| {
        let usage = json!({"input_tokens": FRESH_TOKENS, "cache_read_input_tokens": CACHED_TOKENS, "output_tokens": output_tokens});
        let stop_reason = (!content.is_empty()).then_some(stop_reason);
        json!({"type": "message", "id": id, "role": "assistant", "model": model, "content": content, "stop_reason": stop_reason, "usage": usage})
    };
    let mut opening = vec![json!({"type": "message_start", "message": message(&[], 1)})];
    for (index, block) in blocks.iter().enumerate() {
        let mut empty = block.clone();
        let delta = match block["type"].as_str() {
            Some("text") => {
                json!({"type": "text_delta", "text": std::mem::replace(&mut empty["text"], json!(""))})
            }
            _ => {
                json!({"type": "input_json_delta", "partial_json": std::mem::replace(&mut empty["input"], json!({})).to_string()})
            }
        };
        opening
            .push(json!({"type": "content_block_start", "index": index, "content_block": empty}));
        opening.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        opening.push(json!({"type": "content_block_stop", "index": index}));
    }
    let totals = json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": OUTPUT_TOKENS}});
    (message(&blocks, OUTPUT_TOKENS), opening, vec![totals, json!({"type": "message_stop"})])
}

fn responses(step: &Value, model: &Value, id: &str) -> Forms {
    let text = step.get("text").map(|text| json!({"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": text}]}));
    let call = step.get("tool").map(|name| match &step["input"] {
        Value::String(input) => json!({"type": "custom_tool_call", "call_id": id, "name": name, "input": input}),
        input => json!({"type": "function_call", "call_id": id, "name": name, "arguments": input.to_string()}),
    });
    let items: Vec<Value> = text.into_iter().chain(call).collect();
    let input = FRESH_TOKENS + CACHED_TOKENS;
    let usage = json!({
        "input_tokens": input, "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": OUTPUT_TOKENS, "total_tokens": input + OUTPUT_TOKENS,
    });
    let response =
        json!({"id": id, "model": model, "status": "completed", "output": items, "usage": usage});
    let done = items.iter().map(|item| json!({"type": "response.output_item.done", "item": item}));
    let opening = [json!({"type": "response.created", "response": {"id": id}})]
        .into_iter()
        .chain(done)
        .collect();
    (response.clone(), opening, vec![json!({"type": "response.completed", "response": response})])
}

fn chat(step: &Value, model: &Value, id: &str) -> Forms {
    let calls = step.get("tool").map(|name| json!([{"index": 0, "id": id, "function": {"name": name, "arguments": step["input"].to_string()}}]));
    let message = json!({"role": "assistant", "content": step["text"], "tool_calls": calls});
    let usage = json!({
        "prompt_tokens": FRESH_TOKENS + CACHED_TOKENS, "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "completion_tokens": OUTPUT_TOKENS,
    });
    let plain = json!({"model": model, "choices": [{"message": message}], "usage": usage});
    (
        plain,
        vec![json!({"model": model, "choices": [{"delta": message}]})],
        vec![json!({"choices": [], "usage": usage})],
    )
}

fn gemini(step: &Value, _: &Value, _: &str) -> Forms {
    let call =
        step.get("tool").map(|name| json!({"functionCall": {"name": name, "args": step["input"]}}));
    let parts: Vec<Value> =
        step.get("text").map(|text| json!({"text": text})).into_iter().chain(call).collect();
    let usage = json!({
        "promptTokenCount": FRESH_TOKENS + CACHED_TOKENS, "cachedContentTokenCount": CACHED_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
    });
    let reply = json!({"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}], "usageMetadata": usage});
    (reply.clone(), Vec::new(), vec![reply])
}
