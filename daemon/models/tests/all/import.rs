//! Imports the checkpoints from which llama.cpp's converter made the fixtures, and compares the two results.

use std::fs;

use hearth_models::Tensor;
use hearth_plugin::Meta;
use hearth_quant::{Format, encode_q8_0};
use serde_json::{Value, json};

use crate::assert_refused;
use crate::hub::Mock;

/// A hub with a fixture's checkpoint, and these changes to its `config.json`.
fn offering(name: &str, changes: Value) -> Mock {
    let (mock, folder) = (Mock::new(), hearth_reference::path(name).with_extension(""));
    for file in folder.read_dir().unwrap().map(Result::unwrap) {
        mock.offer(file.file_name().to_str().unwrap(), &file.path());
    }
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    offer_text(&mock, "config.json", config);
    mock
}

fn offer_text(mock: &Mock, name: &str, text: impl ToString) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text.to_string()).unwrap();
    mock.offer(name, file.path());
}

fn values(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.shape.iter().product()];
    tensor.format.decode(&tensor.data, &mut values);
    values
}

#[test]
fn gives_what_the_converter_gives() {
    for name in ["llama", "mixtral", "granitemoe"] {
        let (mut mock, converted) = (offering(name, json!({})), hearth_reference::model(name));
        let imported = mock.pull("owner/repo").unwrap();
        assert!(imported.graph == converted.graph, "{name}");
        for (tensor, want) in converted.gguf.tensors() {
            let got = imported.gguf.tensor(tensor).unwrap();
            let same = match want.format {
                Format::F16 => got.data == encode_q8_0(&values(want)),
                _ => values(got).iter().zip(values(want)).all(|(got, want)| (got - want).abs() < 1e-5),
            };
            assert!(same && got.shape == want.shape, "{name}: {tensor}");
        }
        for key in ["model", "tokens", "token_type", "merges", "bos_token_id", "eos_token_id"] {
            let [got, want] =
                [&imported, &converted].map(|m| &m.gguf.header().metadata[&format!("tokenizer.ggml.{key}")]);
            assert!(got == want, "{name}: {key}");
        }

        let downloads = mock.state().downloads.len();
        mock.pull("owner/repo:Q8_0").unwrap();
        assert_eq!((mock.stored(), mock.state().downloads.len()), (vec!["repo-Q8_0.gguf".into()], downloads));
    }
}

#[test]
fn takes_a_sentencepiece_vocabulary_and_a_template_in_its_own_file() {
    let mut mock = offering("llama", json!({}));
    let vocab = json!({"<unk>": 0, "<s>": 1, "<0x0A>": 2, "▁ab": 3, "ab": 4, "a": 5});
    let merges = ["a b", "▁ ab", "▁a b"];
    let tokenizer = json!({
        "added_tokens": [{"id": 0, "content": "<unk>", "special": true}, {"id": 1, "content": "<s>", "special": true}],
        "post_processor": {"single": [{"SpecialToken": {"id": "<s>"}}]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab, "merges": merges},
    });
    offer_text(&mock, "tokenizer.json", tokenizer);
    offer_text(&mock, "tokenizer_config.json", json!({"bos_token": {"content": "<s>"}, "chat_template": "old"}));
    offer_text(&mock, "chat_template.jinja", "{{ messages }}");
    let model = mock.pull("owner/repo").unwrap();
    let header = model.gguf.header();
    let get = |key| &header.metadata[&format!("tokenizer.ggml.{key}")];
    let (Meta::List(kinds), Meta::List(scores)) = (get("token_type"), get("scores")) else { panic!("no lists") };
    assert_eq!(kinds[..7], [2, 3, 6, 1, 1, 1, 5].map(Meta::Int));
    assert_eq!(scores[3..6], [-1.0, 0.0, -3.0].map(Meta::Float));
    assert_eq!((get("bos_token_id"), get("add_bos_token")), (&Meta::Int(1), &Meta::Bool(true)));
    assert_eq!((header.tokenizer("ggml.model"), header.chat_template()), ("llama", "{{ messages }}"));
}

#[test]
fn refuses_what_it_cannot_import_and_if_possible_before_the_weights_come() {
    let cases = [
        (json!({"architectures": ["BertModel"]}), "no plugin imports it", false),
        (json!({"quantization_config": {"bits": 4}}), "unquantized", false),
        (json!({"num_hidden_layers": 4_000_000_000_u64}), "num_hidden_layers is 4000000000", false),
        (json!({"vocab_size": 100}), "in a model of 100 tokens", false),
        (json!({"rope_parameters": {"rope_type": "dynamic"}}), r#""dynamic" cannot be imported"#, false),
        (json!({"num_hidden_layers": 3}), r#"lacks the tensor "model.layers.2."#, true),
        (json!({"mlp_bias": false}), r#"no use for its tensor "model.layers.0.mlp.down_proj.bias""#, true),
        (json!({"head_dim": 48}), "does not fit config.json", true),
    ];
    for (changes, cause, needs_weights) in cases {
        let mut mock = offering("llama", changes);
        assert_refused(mock.pull("owner/repo"), cause);
        assert_eq!(mock.state().downloads.iter().any(|(file, _)| file == "model.safetensors"), needs_weights);
        assert!(mock.stored().iter().all(|name| name.starts_with('.')));
    }
    assert_refused(offering("llama", json!({})).pull("owner/repo:Q4_K_M"), "only as Q8_0");
}
