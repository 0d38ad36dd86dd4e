//! How checkpoints of Llama, Mistral, Mixtral and GraniteMoe become GGUF files.

use std::f64::consts::TAU;

use hearth_plugin::{Checkpoint, Error, Import, Meta, Pick, Result, Source, refuse};
use serde_json::Value;

/// GGUF's keys, and those of `config.json` that they copy where it has them.
const SIZES: [(&str, &str); 9] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("vocab_size", "vocab_size"),
];
const FLOATS: [(&str, &str); 5] = [
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

pub fn plan(Checkpoint { config, tokenizer }: &Checkpoint) -> Result<Option<Import>> {
    let architecture = match config["architectures"][0].as_str() {
        Some("LlamaForCausalLM" | "MistralForCausalLM" | "MixtralForCausalLM") => "llama",
        Some("GraniteMoeForCausalLM") => "granitemoe",
        _ => return Ok(None),
    };
    if !config["quantization_config"].is_null() || config["hidden_act"].as_str().is_some_and(|name| name != "silu") {
        refuse!("only checkpoints with unquantized weights and the silu activation can be imported");
    }
    let mut plan = Plan { import: Import::default(), config, architecture };
    let head_size = match config["head_dim"] {
        Value::Null => plan.size("hidden_size", 1 << 20)? / plan.size("num_attention_heads", 1024)?,
        _ => plan.size("head_dim", 4096)?,
    };
    plan.settings(head_size)?;
    plan.rope(head_size)?;
    plan.tokenizer(tokenizer)?;
    plan.tensors(head_size)?;
    Ok(Some(plan.import))
}

struct Plan<'c> {
    import: Import,
    config: &'c Value,
    architecture: &'static str,
}

impl Plan<'_> {
    fn size(&self, key: &str, limit: u64) -> Result<usize> {
        let size = self.config[key].as_u64().filter(|size| (1..=limit).contains(size));
        Ok(size.ok_or_else(|| Error(format!("{key} is {} in config.json", self.config[key])))? as usize)
    }

    fn set(&mut self, key: &str, value: impl Into<Option<Meta>>) {
        self.import.metadata.extend(value.into().map(|value| (format!("{}.{key}", self.architecture), value)));
    }

    fn add(&mut self, name: impl Into<String>, source: Source) {
        self.import.tensors.insert(name.into(), source);
    }

    fn settings(&mut self, head_size: usize) -> Result<()> {
        self.import.metadata.insert("general.architecture".into(), Meta::Text(self.architecture.into()));
        for (key, source) in SIZES {
            self.set(key, int(&self.config[source]));
        }
        for (key, source) in FLOATS {
            self.set(key, float(&self.config[source]));
        }
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.set(key, Meta::Int(head_size as i128));
        }
        // This architecture has no window in GGUF, and up to the window's length it makes no difference.
        if let Some(window) = self.config["sliding_window"].as_u64() {
            let context = self.size("max_position_embeddings", u32::MAX.into())? as u64;
            self.set("context_length", Meta::Int(window.min(context).into()));
        }
        Ok(())
    }

    fn rope(&mut self, head_size: usize) -> Result<()> {
        let rope = self.config.get("rope_parameters").unwrap_or(&self.config["rope_scaling"]);
        let number = |key: &str, default| rope[key].as_f64().or(self.config[key].as_f64()).unwrap_or(default);
        let base = number("rope_theta", 1e4);
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => {}
            kind @ ("linear" | "yarn") => {
                self.set("rope.scaling.type", Meta::Text(kind.into()));
                self.set("rope.scaling.factor", float(&rope["factor"]));
                self.set("rope.scaling.original_context_length", int(&rope["original_max_position_embeddings"]));
                self.set("rope.scaling.yarn_attn_factor", float(&rope["attention_factor"]));
                self.set("rope.scaling.yarn_beta_fast", float(&rope["beta_fast"]));
                self.set("rope.scaling.yarn_beta_slow", float(&rope["beta_slow"]));
                self.set("rope.scaling.yarn_truncate", rope["truncate"].as_bool().map(Meta::Bool));
            }
            // Pairs that turned fewer than `low` times in the original context are slowed by the factor, those that
            // turned more than `high` times stay, and the others are blended.
            "llama3" => {
                let (low, high) = (number("low_freq_factor", 1.0), number("high_freq_factor", 4.0));
                let (factor, original) = (number("factor", 8.0), number("original_max_position_embeddings", 8192.0));
                let divisors = (0..head_size / 2).map(|pair| {
                    let turns = original * base.powf(-2.0 * pair as f64 / head_size as f64) / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (kept + (1.0 - kept) / factor).recip() as f32
                });
                self.add("rope_freqs.weight", Source::Values(divisors.collect()));
            }
            other => refuse!("RoPE scaling of the type {other:?} cannot be imported"),
        }
        self.set("rope.freq_base", Meta::Float(base));
        Ok(())
    }

    /// Names the tokenizer as GGUF does, by how it splits text.
    fn tokenizer(&mut self, tokenizer: &Value) -> Result<()> {
        let (model, split) = (&tokenizer["model"], &tokenizer["pre_tokenizer"]);
        let steps = split["pretokenizers"].as_array().map_or(std::slice::from_ref(split), Vec::as_slice);
        let kinds: Vec<_> = steps.iter().filter_map(|step| step["type"].as_str()).collect();
        let pattern = steps.first().and_then(|step| step["pattern"]["Regex"].as_str()).unwrap_or_default();
        let with_digits = |digits| {
            let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}";
            format!(r"{words}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        };
        let names = match kinds[..] {
            _ if model["type"] != "BPE" => refuse!("a checkpoint needs a tokenizer.json of the type BPE"),
            [] | ["Metaspace"] if model["byte_fallback"] == true => ["llama", "default"],
            // Granite's vocabulary is StarCoder's, which published files split into single digits.
            ["ByteLevel"] | ["Digits", "ByteLevel"] if self.architecture == "granitemoe" => ["gpt2", "refact"],
            ["ByteLevel"] => ["gpt2", "gpt-2"],
            ["Digits", "ByteLevel"] if steps[0]["individual_digits"] == true => ["gpt2", "smollm"],
            ["Split", "ByteLevel"] if pattern == with_digits("") => ["gpt2", "qwen2"],
            ["Split", "ByteLevel"] if pattern == with_digits("{1,3}") => {
                ["gpt2", if model["ignore_merges"] == true { "llama-bpe" } else { "dbrx" }]
            }
            _ => refuse!("its pre-tokenizer is not known: {split}"),
        };
        for (key, name) in ["model", "pre"].into_iter().zip(names) {
            self.import.metadata.insert(format!("tokenizer.ggml.{key}"), Meta::Text(name.into()));
        }
        Ok(())
    }

    fn tensors(&mut self, head_size: usize) -> Result<()> {
        let matrix = |name: &str, pick| Source::Quantized(vec![format!("{name}.weight")], pick);
        let exact = |name: &str| Source::Exact(format!("{name}.weight"), None);
        self.add("token_embd.weight", matrix("model.embed_tokens", None));
        self.add("output_norm.weight", exact("model.norm"));
        if self.config["tie_word_embeddings"] == true {
            self.import.ignored.push("lm_head.weight".into());
        } else {
            self.add("output.weight", matrix("lm_head", None));
        }
        // Checkpoints pair a head's halves for RoPE, and GGUF its neighbours.
        let interleaved =
            Pick { rows: (0..head_size).map(|i| i / 2 + i % 2 * head_size / 2).collect(), period: head_size };
        let hidden = self.size("intermediate_size", 1 << 17)?;
        let mut linears = vec![
            ("attn_q", "self_attn.q_proj", Some(interleaved.clone())),
            ("attn_k", "self_attn.k_proj", Some(interleaved)),
            ("attn_v", "self_attn.v_proj", None),
            ("attn_output", "self_attn.o_proj", None),
        ];
        let dense = self.config["num_local_experts"].is_null();
        if dense {
            linears.extend([("ffn_gate", "mlp.gate_proj", None), ("ffn_up", "mlp.up_proj", None)]);
            linears.push(("ffn_down", "mlp.down_proj", None));
        }

        for index in 0..self.size("num_hidden_layers", 512)? {
            let (to, from) =
                (|name: &str| format!("blk.{index}.{name}"), |name: &str| format!("model.layers.{index}.{name}"));
            self.import.ignored.push(from("self_attn.rotary_emb.inv_freq"));
            self.add(to("attn_norm.weight"), exact(&from("input_layernorm")));
            self.add(to("ffn_norm.weight"), exact(&from("post_attention_layernorm")));
            for (name, source, pick) in &linears {
                self.add(to(name) + ".weight", matrix(&from(source), pick.clone()));
                if self.config[if name.starts_with("attn") { "attention_bias" } else { "mlp_bias" }] == true {
                    self.add(to(name) + ".bias", Source::Exact(from(source) + ".bias", pick.clone()));
                }
            }
            if dense {
                continue;
            }
            let moe = |name: &str| from("block_sparse_moe.") + name;
            let (router, [gate, up, down]) = if self.architecture == "granitemoe" {
                let half = |start| Some(Pick { rows: (start..start + hidden).collect(), period: 2 * hidden });
                let [gate, up] = [0, hidden].map(|start| matrix(&moe("input_linear"), half(start)));
                ("router.layer", [gate, up, matrix(&moe("output_linear"), None)])
            } else {
                let count = self.size("num_local_experts", 1024)?;
                let each = |name| (0..count).map(|expert| moe(&format!("experts.{expert}.{name}.weight"))).collect();
                ("gate", ["w1", "w3", "w2"].map(|name| Source::Quantized(each(name), None)))
            };
            self.add(to("ffn_gate_inp.weight"), exact(&moe(router)));
            self.add(to("ffn_gate_exps.weight"), gate);
            self.add(to("ffn_up_exps.weight"), up);
            self.add(to("ffn_down_exps.weight"), down);
        }
        Ok(())
    }
}

fn int(value: &Value) -> Option<Meta> {
    value.as_u64().map(|number| Meta::Int(number.into()))
}

fn float(value: &Value) -> Option<Meta> {
    value.as_f64().map(Meta::Float)
}
