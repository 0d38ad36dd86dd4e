//! The bundled plugins, through their libraries. Whether their graphs compute the right thing is the engine's test.

use hearth_models::Plugins;
use hearth_plugin::{Header, Meta};
use hearth_reference::{NAMES, model};

fn refusal(name: &str, change: impl FnOnce(&mut Header)) -> String {
    let mut header = model(name).gguf.header().clone();
    change(&mut header);
    Plugins::load(&[]).graph(&header).unwrap_err().to_string()
}

#[test]
fn every_tensor_is_used_or_ignored() {
    for name in NAMES {
        let model = model(name);
        let ops = serde_json::to_string(&model.graph.ops).unwrap();
        for tensor in model.gguf.tensors().keys() {
            let used = ops.contains(&format!("{tensor:?}"));
            assert_ne!(used, model.graph.ignored.contains(tensor), "{name}: {tensor}");
        }
        assert_eq!(
            model.graph.ignored.is_empty(),
            !["qwen35moe", "qwen35", "qwen4exp", "glm5-next"].contains(&name),
            "{name}"
        );
    }
}

#[test]
fn refusals_name_the_cause() {
    let set = |key: &'static str, value| move |header: &mut Header| drop(header.metadata.insert(key.into(), value));
    let text = |text: &str| Meta::Text(text.into());
    let cases = [
        (refusal("llama", set("general.architecture", text("mamba"))), r#"architecture "mamba" (known: "#),
        (refusal("llama", set("llama.block_count", Meta::Int(0))), "llama.block_count is 0"),
        (refusal("llama", set("llama.block_count", Meta::Int(3))), "tensor blk.2.attn_norm.weight is missing"),
        (refusal("llama", set("llama.rope.freq_base", Meta::Float(f64::NAN))), "llama.rope.freq_base is"),
        (refusal("llama", set("llama.rope.scaling.type", text("longrope"))), r#""longrope" is not supported"#),
        (
            refusal("qwen3", set("qwen3.feed_forward_length", Meta::Int(64))),
            "[96, 160], but the file's settings call for [96, 64]",
        ),
        (
            refusal("qwen3", |header| drop(header.metadata.remove("qwen3.context_length"))),
            "qwen3.context_length is missing",
        ),
    ];
    for (message, cause) in cases {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn absurd_settings_end_quickly_and_without_a_panic() {
    let plugins = Plugins::load(&[]);
    for name in NAMES {
        let model = model(name);
        let header = model.gguf.header();
        for key in header.metadata.keys().filter(|key| key.starts_with(header.architecture())) {
            for value in [Meta::Int(0), Meta::Int(1 << 24), Meta::Int(u32::MAX.into()), Meta::Float(-1.0)] {
                let mut header = header.clone();
                header.metadata.insert(key.clone(), value.clone());
                match plugins.graph(&header) {
                    Ok(_) => assert!(!key.ends_with(".block_count") && !key.ends_with("head_count"), "{key} {value:?}"),
                    Err(error) => assert!(!error.to_string().contains("panicked"), "{key} {value:?}: {error}"),
                }
            }
        }
    }
}
