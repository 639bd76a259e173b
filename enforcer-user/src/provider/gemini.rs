//! Gemini and Vertex: `generateContent` and its kin, Interactions, and Live.

use http::Response;
use serde_json::{Value, json};

use super::json::{Object, count};
use super::request::Route;
use super::statement::{End, Progress, Stated, Used};
use super::{Format, Kind, Order, Refusal, Statement, Utterance, Why, ends_in};
use crate::quota::Tokens;

const GENERATE: [&str; 2] = [":generateContent", ":streamGenerateContent"];
const INTERACTIONS: [&str; 1] = ["/interactions"];
const EMBED: [&str; 2] = [":embedContent", ":batchEmbedContents"];
const BATCH: [&str; 1] = [":batchGenerateContent"];
const FREE: [&str; 5] = [":countTokens", ":computeTokens", ":cancel", "/cancel", "/files"];
/// The API takes each key in either spelling.
const CONFIGS: [&str; 2] = ["generationConfig", "generation_config"];
const LIMITS: [Route; 4] = [
    &["generationConfig", "maxOutputTokens"],
    &["generationConfig", "max_output_tokens"],
    &["generation_config", "max_output_tokens"],
    &["generation_config", "maxOutputTokens"],
];

pub(super) struct Gemini;

pub(super) fn serves(path: &str) -> bool {
    path.contains("BidiGenerateContent")
        || [&GENERATE[..], &INTERACTIONS, &EMBED, &BATCH]
            .iter()
            .any(|endings| ends_in(path, endings))
}

impl Format for Gemini {
    fn order(&self, path: &str, body: &Object) -> Order {
        let model = model_in(path).or_else(|| model_of(body));
        if ends_in(path, &FREE) {
            Order::of(Kind::Free, None)
        } else if ends_in(path, &BATCH) {
            let mut batch = None;
            let inputs =
                ["inputConfig", "input_config"].map(|key| body.object("batch").object(key));
            for input in inputs {
                input.object("requests").each("requests", |item| {
                    batch = Order::and(
                        batch.take(),
                        generation(&item.object("request"), model.clone()),
                    );
                });
            }
            batch.unwrap_or(Order::of(Kind::Unknown, model))
        } else if ends_in(path, &EMBED)
            || (path.ends_with(":predict") && path.contains("embedding"))
        {
            Order::of(Kind::Embedding, model)
        } else if body.is_empty() {
            Order::of(Kind::Unknown, model)
        } else if ends_in(path, &INTERACTIONS) {
            generation(body, model).limited_at(body, &LIMITS[2..])
        } else if ends_in(path, &GENERATE) {
            generation(body, model)
        } else {
            Order::of(Kind::Unknown, model)
        }
    }

    fn socket_order(&self, message: &Object) -> Option<Order> {
        Some(Order::of(Kind::Free, model_of(&message.get("setup")?)))
    }

    fn read(&self, document: &Object, statement: &mut Statement) {
        if document.has("error") {
            return statement.end = End::Failed;
        }
        let signs_of_work = ["candidates", "toolCall", "event_type"];
        if signs_of_work.iter().any(|key| document.has(key))
            || document.object("serverContent").has("modelTurn")
        {
            statement.reach(Progress::Working);
        }
        let inner = document.get::<Object>("interaction");
        let reply = inner.as_ref().unwrap_or(document);
        statement.note_model(reply.name("modelVersion").or_else(|| model_of(reply)));
        if let Some(usage) =
            reply.tree("usage").filter(|usage| !usage["total_input_tokens"].is_null())
        {
            let is_running =
                matches!(reply.name("status").as_deref(), Some("queued" | "in_progress"));
            return statement.state(
                interaction_used(&usage),
                if is_running { Stated::Input } else { Stated::Final },
            );
        }
        let mut predicted = 0;
        document.each("predictions", |prediction| {
            let statistics = prediction.object("embeddings").tree("statistics");
            predicted += statistics.map_or(0, |statistics| count(&statistics["token_count"]));
        });
        if predicted != 0 {
            let tokens = Tokens { input: predicted, ..Tokens::default() };
            return statement.state(Used { tokens, ..Used::default() }, Stated::Final);
        }

        // Each chunk has the counts so far, which can also fall. The last that has any is right.
        let usage = document.tree("usageMetadata");
        if let Some(usage) = usage.filter(|usage| !usage["promptTokenCount"].is_null()) {
            let web_searches = statement.used.web_searches;
            statement.state(Used { web_searches, ..used_in(&usage) }, Stated::SoFar);
            statement.note_tier(usage["serviceTier"].as_str().map(str::to_lowercase));
        }
        let mut has_finished = document.object("serverContent").is_true("turnComplete");
        document.each("candidates", |candidate| {
            has_finished |= candidate.has("finishReason");
            let grounding = candidate.object("groundingMetadata");
            let queries = grounding
                .get::<Vec<serde::de::IgnoredAny>>("webSearchQueries")
                .map_or(0, |q| q.len());
            // Before Gemini 3, a prompt pays once however often it searches.
            let pays_once =
                statement.model.as_ref().is_some_and(|model| model.starts_with("gemini-2"));
            let searches = if pays_once { queries.min(1) } else { queries };
            statement.used.web_searches = statement.used.web_searches.max(searches as u64);
        });
        if has_finished {
            statement.close();
        }
    }

    fn listen(&self, document: &Object, utterance: &mut Utterance) {
        document.each("candidates", |candidate| {
            candidate.object("content").each("parts", |part| {
                if !part.is_true("thought") {
                    utterance.say(&part, "text");
                }
                let call = part.object("functionCall");
                utterance.call_with(&call, "args");
                utterance.argue(&call, "partialArgs");
            });
        });
        document
            .object("toolCall")
            .each("functionCalls", |call| utterance.call_with(&call, "args"));

        let inner = document.get::<Object>("interaction");
        let interaction = inner.as_ref().unwrap_or(document);
        utterance.identify(interaction);
        for step in ["step", "delta"].into_iter().filter_map(|key| document.get(key)) {
            utterance.is_streamed = true;
            listen_to_step(&step, utterance);
        }
        if !utterance.is_streamed {
            interaction.each("steps", |step| listen_to_step(&step, utterance));
        }
    }

    fn refuse(&self, refusal: &Refusal) -> Response<String> {
        let status = match refusal.why {
            Why::Error(status) if status.is_server_error() => "UNAVAILABLE",
            Why::Error(_) => "INVALID_ARGUMENT",
            Why::Rate | Why::Breaker | Why::Budget | Why::Paused => "RESOURCE_EXHAUSTED",
        };
        let delay = refusal.seconds().filter(|_| refusal.is_passing()).map(|seconds| {
            json!({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": format!("{seconds}s")})
        });
        let error = json!({
            "code": refusal.status().as_u16(), "message": refusal.text(), "status": status,
            "details": Vec::from_iter(delay),
        });
        refusal.respond(refusal.status(), json!({"error": error}))
    }
}

/// One of an interaction, or a piece of one.
fn listen_to_step(step: &Object, utterance: &mut Utterance) {
    match step.name("type").as_deref() {
        Some("function_call" | "arguments_delta") => utterance.call_with(step, "arguments"),
        Some("text") => utterance.say(step, "text"),
        Some("model_output") => step.each("content", |part| utterance.say(&part, "text")),
        _ => {}
    }
}

/// As in `…/models/NAME:method`, or on Vertex `NAME@VERSION`.
pub(super) fn model_in(path: &str) -> Option<String> {
    Some(path.rsplit_once("/models/")?.1.split(':').next()?.into())
}

fn model_of(object: &Object) -> Option<String> {
    Some(object.name("model")?.rsplit("models/").next()?.into())
}

fn generation(body: &Object, model: Option<String>) -> Order {
    let spelling = if body.has(CONFIGS[1]) { &LIMITS[2..] } else { &LIMITS[..] };
    let choices = CONFIGS.into_iter().flat_map(|config| {
        ["candidateCount", "candidate_count"].map(|key| body.count_at(&[config, key]))
    });
    let order = Order {
        more_choices: choices.flatten().max().unwrap_or(1).saturating_sub(1),
        tier: body
            .name("serviceTier")
            .or_else(|| body.name("service_tier"))
            .map(|t| t.to_lowercase()),
        least_limit: body.count_at(&[CONFIGS[0], "thinkingConfig", "thinkingBudget"]).unwrap_or(0),
        has_tools: body.has("tools"),
        ..Order::of(Kind::Generation, model)
    };
    order.limited_at(body, spelling)
}

fn used_in(usage: &Value) -> Used {
    let sum = |keys: &[&str]| keys.iter().map(|&key| count(&usage[key])).sum();
    let share = |key: &str, modality: &str| {
        let parts = usage[key].as_array().into_iter().flatten();
        parts
            .filter(|part| part["modality"] == modality)
            .map(|part| count(&part["tokenCount"]))
            .sum::<u64>()
    };
    let of_output = |modality| {
        share("candidatesTokensDetails", modality) + share("responseTokensDetails", modality)
    };
    Used {
        tokens: Tokens {
            input: sum(&["promptTokenCount", "toolUsePromptTokenCount"]),
            cache_read: count(&usage["cachedContentTokenCount"]),
            cache_write: 0,
            output: sum(&["candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount"]),
        },
        audio_in: share("promptTokensDetails", "AUDIO"),
        cached_audio: share("cacheTokensDetails", "AUDIO"),
        audio_out: of_output("AUDIO"),
        image_out: of_output("IMAGE"),
        ..Used::default()
    }
}

fn interaction_used(usage: &Value) -> Used {
    let tokens = Tokens {
        input: count(&usage["total_input_tokens"]) + count(&usage["total_tool_use_tokens"]),
        cache_read: count(&usage["total_cached_tokens"]),
        cache_write: 0,
        output: count(&usage["total_output_tokens"]) + count(&usage["total_thought_tokens"]),
    };
    Used { tokens, ..Used::default() }
}
