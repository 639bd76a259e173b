//! Ollama's own API. Its `/v1` paths are OpenAI's.

use http::Response;
use serde_json::json;

use super::json::Object;
use super::statement::{End, Progress, Stated, Used};
use super::{Format, Kind, Order, Refusal, Statement, Utterance};
use crate::quota::Tokens;

pub(super) struct Ollama;

fn kind_of(path: &str) -> Option<Kind> {
    match path.strip_prefix("/api/")? {
        "chat" | "generate" => Some(Kind::Generation),
        "embed" | "embeddings" => Some(Kind::Embedding),
        "show" | "pull" | "copy" | "delete" => Some(Kind::Free),
        _ => None,
    }
}

pub(super) fn serves(path: &str) -> bool {
    kind_of(path).is_some()
}

impl Format for Ollama {
    fn order(&self, path: &str, body: &Object) -> Order {
        let order = Order::of(kind_of(path).unwrap_or_default(), body.name("model"));
        match order.kind {
            // The model's template adds to every prompt.
            Kind::Generation if !body.is_empty() => {
                Order { has_tools: true, ..order.limited_at(body, &[&["options", "num_predict"]]) }
            }
            _ => order,
        }
    }

    fn read(&self, document: &Object, statement: &mut Statement) {
        if document.has("error") {
            return statement.end = End::Failed;
        }
        statement.reach(Progress::Working);
        statement.note_model(document.name("model"));
        let [input, output] =
            ["prompt_eval_count", "eval_count"].map(|key| document.get::<u32>(key));
        if input.or(output).is_some() {
            let [input, output] = [input, output].map(|count| count.unwrap_or(0).into());
            let cache_read = document.get::<u32>("prompt_eval_cached_count").unwrap_or(0).into();
            let tokens = Tokens { input, cache_read, output, ..Tokens::default() };
            statement.state(Used { tokens, ..Used::default() }, Stated::Final);
        }
    }

    fn listen(&self, document: &Object, utterance: &mut Utterance) {
        let message = document.object("message");
        utterance.say(document, "response");
        utterance.say(&message, "content");
        message
            .each("tool_calls", |call| utterance.call_with(&call.object("function"), "arguments"));
    }

    fn refuse(&self, refusal: &Refusal) -> Response<String> {
        refusal.respond(refusal.status(), json!({"error": refusal.text()}))
    }
}
