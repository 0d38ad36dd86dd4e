//! A checkpoint's tokenizer and chat template as GGUF's `tokenizer.*` keys.

use std::collections::HashMap;

use hearth_plugin::Meta;
use serde_json::Value;

use crate::Metadata;

const MAX_TOKENS: u64 = 1 << 20;

/// GGUF's token types.
const NORMAL: i128 = 1;
const UNKNOWN: i128 = 2;
const CONTROL: i128 = 3;
const USER_DEFINED: i128 = 4;
const UNUSED: i128 = 5;
const BYTE: i128 = 6;

/// Adds the keys, from `config.json`, `tokenizer.json`, `tokenizer_config.json` and `chat_template.jinja`.
pub fn add(
    metadata: &mut Metadata,
    config: &Value,
    tokenizer: &Value,
    settings: &Value,
    template: Option<String>,
) -> Result<(), String> {
    let by_scores = metadata.get("tokenizer.ggml.model") == Some(&Meta::Text("llama".into()));
    let mut set = |key: &str, value| drop(metadata.insert(format!("tokenizer.{key}"), value));
    let texts = |texts: Vec<String>| Meta::List(texts.into_iter().map(Meta::Text).collect());

    let (tokens, kinds): (Vec<_>, Vec<_>) = tokens(config, tokenizer, by_scores)?.into_iter().unzip();
    let merges = list(&tokenizer["model"]["merges"]).iter().map(|merge| match merge {
        Value::String(both) => both.split_once(' '),
        pair => pair[0].as_str().zip(pair[1].as_str()),
    });
    let merges: Vec<_> = merges.collect::<Option<_>>().ok_or("a merge is not a pair of tokens")?;
    if by_scores {
        // These merges were made from SentencePiece's scores, in their order, which is all that matters of them.
        let ranks: HashMap<_, _> = merges.iter().enumerate().rev().map(|(i, (a, b))| (format!("{a}{b}"), i)).collect();
        let score = |token| Meta::Float(-(*ranks.get(token).unwrap_or(&merges.len()) as f64));
        set("ggml.scores", Meta::List(tokens.iter().map(score).collect()));
    } else {
        set("ggml.merges", texts(merges.iter().map(|(a, b)| format!("{a} {b}")).collect()));
    }

    for (key, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        let token = &settings[format!("{name}_token")];
        let named = token.as_str().or(token["content"].as_str()).and_then(|text| tokens.iter().position(|t| t == text));
        let ids = &config[format!("{name}_token_id")];
        let id = named.or(ids.as_u64().or(ids[0].as_u64()).map(|id| id as usize));
        if let Some(id) = id.filter(|&id| id < tokens.len()) {
            set(&format!("ggml.{key}_token_id"), Meta::Int(id as i128));
        }
    }
    let processor = &tokenizer["post_processor"];
    let mut steps = list(&processor["processors"]).iter().chain([processor]);
    let adds_bos = steps.any(|step| step["single"][0].get("SpecialToken").is_some());
    set("ggml.add_bos_token", Meta::Bool(settings["add_bos_token"].as_bool().unwrap_or(adds_bos)));
    if let Some(flag) = settings["add_prefix_space"].as_bool() {
        set("ggml.add_space_prefix", Meta::Bool(flag));
    }
    let inline = &settings["chat_template"];
    let default =
        list(inline).iter().find(|named| named["name"] == "default").map_or(inline, |named| &named["template"]);
    if let Some(template) = template.or(default.as_str().map(Into::into)) {
        set("chat_template", Meta::Text(template));
    }
    set("ggml.token_type", Meta::List(kinds.into_iter().map(Meta::Int).collect()));
    set("ggml.tokens", texts(tokens));
    Ok(())
}

/// The text and type of each row of the token table.
fn tokens(config: &Value, tokenizer: &Value, byte_tokens: bool) -> Result<Vec<(String, i128)>, String> {
    let size = config["vocab_size"].as_u64().filter(|&size| size <= MAX_TOKENS).ok_or("vocab_size is not usable")?;
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let plain = tokenizer["model"]["vocab"].as_object().ok_or("it has no vocabulary")?.iter().map(|(text, id)| {
        let is_byte = byte_tokens && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        (text.as_str(), id, if is_byte { BYTE } else { NORMAL })
    });
    let added = list(&tokenizer["added_tokens"]).iter().map(|token| {
        let text = token["content"].as_str().unwrap_or_default();
        // Some checkpoints forget to mark their markers as special.
        let is_special = token["special"] == true || text.starts_with("<|") && text.ends_with("|>");
        let kind = if is_special { CONTROL } else { USER_DEFINED };
        (text, &token["id"], if tokenizer["model"]["unk_token"] == text { UNKNOWN } else { kind })
    });
    for (text, id, kind) in plain.chain(added) {
        let slot = id.as_u64().and_then(|id| tokens.get_mut(id as usize));
        *slot.ok_or_else(|| format!("the token {text:?} has the id {id}, in a model of {size} tokens"))? =
            (text.into(), kind);
    }
    Ok(tokens)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
