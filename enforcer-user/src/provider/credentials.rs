//! Where a request carries its API key. Only hashes leave this file.

use http::header::AUTHORIZATION;
use http::request::Parts;
use percent_encoding::percent_decode_str;

use crate::policy::{Api, KeyHash};

/// The one that the provider is likeliest to go by comes first.
pub(crate) fn keys_in(api: Api, head: &Parts) -> Vec<KeyHash> {
    let names = match api {
        Api::OpenAi | Api::Bedrock => ["authorization", "api-key", "x-api-key", "x-goog-api-key"],
        Api::Anthropic => ["x-api-key", "authorization", "api-key", "x-goog-api-key"],
        Api::Gemini => ["x-goog-api-key", "authorization", "x-api-key", "api-key"],
    };
    let in_headers = names.into_iter().filter_map(|name| {
        let value = head.headers.get(name)?.to_str().ok()?.trim();
        Some(if name == AUTHORIZATION { key_in_authorization(value) } else { value }.into())
    });
    let pairs = head.uri.query().unwrap_or_default().split('&');
    let in_query = pairs
        .filter_map(|pair| pair.strip_prefix("key="))
        .map(|key| percent_decode_str(key).decode_utf8_lossy());
    let keys = in_headers.chain(in_query.take(1)).filter(|key| !key.is_empty());
    keys.map(|key| KeyHash::of(key.as_bytes())).collect()
}

/// A token after its scheme, or the id of the access key behind an AWS signature.
fn key_in_authorization(value: &str) -> &str {
    match (value.split_once("Credential="), value.split_once(' ')) {
        (Some((_, credential)), _) => credential.split('/').next().unwrap_or(credential),
        (None, Some((_, token))) => token.trim(),
        (None, None) => value,
    }
}
