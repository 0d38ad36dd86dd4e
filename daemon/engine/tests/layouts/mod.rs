//! Fixtures, rewritten in the ways in which published files differ from the converter's, still match transformers.

use std::collections::BTreeMap;

use hearth_models::{Gguf, Model, Plugins, Tensor};
use hearth_plugin::Meta;

use super::{check_model, cpu};

struct File {
    fixture: &'static str,
    keys: BTreeMap<String, Meta>,
    tensors: BTreeMap<String, Tensor>,
}

impl File {
    fn of(fixture: &'static str) -> File {
        let file = &hearth_reference::model(fixture).gguf;
        File { fixture, keys: file.header().metadata.clone(), tensors: file.tensors().clone() }
    }

    /// Replaces a part of the names of keys and tensors. An empty replacement removes them.
    fn rename(&mut self, changes: &[(&str, &str)]) {
        fn rename<T>(all: &mut BTreeMap<String, T>, old: &str, new: &str) -> usize {
            let taken: Vec<_> = all.extract_if(.., |name, _| name.contains(old)).collect();
            let count = taken.len();
            all.extend(taken.into_iter().filter(|_| !new.is_empty()).map(|(name, it)| (name.replace(old, new), it)));
            count
        }
        for (old, new) in changes {
            assert!(rename(&mut self.keys, old, new) + rename(&mut self.tensors, old, new) > 0, "no name has {old}");
        }
    }

    fn set(&mut self, key: &str, value: Meta) {
        self.keys.insert(format!("{}.{key}", self.fixture), value);
    }

    /// Changes each value of the `f32` tensors whose names end so.
    fn change(&mut self, ending: &str, change: fn(f32) -> f32) {
        for (_, tensor) in self.tensors.iter_mut().filter(|(name, _)| name.ends_with(ending)) {
            let values = tensor.data.as_chunks().0.iter().map(|&bytes| change(f32::from_le_bytes(bytes)));
            tensor.data = values.flat_map(f32::to_le_bytes).collect();
        }
    }

    /// Cuts the matrices called `stacked` in two, of which the second has `rows` rows.
    fn unstack(&mut self, stacked: &str, parts: [&str; 2], rows: usize) {
        let taken = Vec::from_iter(self.tensors.extract_if(.., |name, _| name.contains(stacked)));
        assert!(!taken.is_empty(), "no name has {stacked}");
        for (name, Tensor { format, shape, mut data }) in taken {
            for (part, rows) in parts.into_iter().zip([shape[1] - rows, rows]) {
                let (shape, data) = (vec![shape[0], rows], data.split_to(rows * format.bytes(shape[0])));
                self.tensors.insert(name.replace(stacked, part), Tensor { format, shape, data });
            }
        }
    }

    fn open(&self) -> (Model, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rewritten.gguf");
        Gguf::write(&path, &self.keys, &self.tensors).unwrap();
        (Model::open(self.fixture, path, &Plugins::load(&[])).unwrap(), folder)
    }

    fn check(&self) {
        check_model(&cpu(1), &self.open().0, &hearth_reference::expected(self.fixture));
    }

    /// For changes that leave the weights and their names alone.
    fn check_graph(&self) {
        assert_eq!(self.open().0.graph.ops, hearth_reference::model(self.fixture).graph.ops);
    }
}

#[test]
fn glm_as_reap50() {
    let mut file = File::of("glm5-next");
    file.change(".ssm_a", |negative| -negative);
    file.set("swiglu_limit", Meta::Float(1.5));
    file.rename(&[
        ("_fn.weight", "_fn"),
        ("_base.weight", "_base"),
        ("_scale.weight", "_scale"),
        ("indexer_compressor_gate.weight", "indexer.kpool_gate"),
        ("indexer_compressor_ape.weight", "indexer.kpool_ape"),
        ("kda.gate_lower_bound", "ssm.gate_lower_bound"),
        ("hyper_connection.count", "attention.hc.mult"),
        ("hyper_connection.sinkhorn_iterations", "attention.hc.sinkhorn_iters"),
        ("hyper_connection.epsilon", "attention.hc.eps"),
        ("attention.indexer.kpool", ""),
        ("swiglu_clamp", ""),
        ("blk.4.", ""),
    ]);
    file.check();
}

#[test]
fn glm_as_antirez_under_the_earlier_name() {
    let mut file = File::of("glm5-next");
    file.change(".ssm_a", |negative| (-negative).ln());
    file.set("swiglu_limit", Meta::Float(1.5));
    for (layer, name) in (0..3).flat_map(|layer| ["q", "k", "v", "output"].map(|name| (layer, name))) {
        file.rename(&[(&format!("blk.{layer}.attn_{name}."), &format!("blk.{layer}.kda_{name}."))]);
    }
    file.rename(&[
        ("indexer_compressor_", "indexer.pool_"),
        ("ssm_conv1d_q", "kda_q_conv"),
        ("ssm_conv1d_k", "kda_k_conv"),
        ("ssm_conv1d_v", "kda_v_conv"),
        ("ssm_norm", "kda_o_norm"),
        ("ssm_dt.bias", "kda_dt_bias.weight"),
        ("ssm_a", "kda_a_log.weight"),
        ("ssm_", "kda_"),
        ("kda.gate_lower_bound", "linear_attention.gate_lower_bound"),
        ("kda.head_dim", "linear_attention.head_dimension"),
        ("ssm.conv_kernel", "linear_attention.conv_kernel"),
        ("kpool_select_tail", ""),
        ("indexer.kpool", "indexer.pool_size"),
        ("_length_mla", "_length"),
        ("rope.dimension_count", "attention.rope_dimension_count"),
        ("attention.head_count_kv", "layer_types"),
        ("swiglu_clamp", ""),
        ("expert_gating_func", ""),
        ("attention.layer_norm_epsilon", ""),
        ("glm5-next.", "glm5next."),
    ]);
    file.keys.insert("general.architecture".into(), Meta::Text("glm5next".into()));
    file.check();
}

#[test]
fn glm_as_ddh0_with_a_fourth_axis_of_taps() {
    let mut file = File::of("glm5-next");
    file.rename(&[("indexer_compressor_", "indexer.kpool_")]);
    file.tensors.iter_mut().filter(|(name, _)| name.contains("conv1d")).for_each(|(_, taps)| taps.shape.resize(4, 1));
    assert_eq!(file.open().0.graph.ops.len(), hearth_reference::model("glm5-next").graph.ops.len());
}

#[test]
fn gemma_with_keys_for_the_layers_that_share_them() {
    let mut file = File::of("gemma4-small");
    for name in ["attn_k", "attn_v", "attn_k_norm"] {
        file.tensors.insert(format!("blk.3.{name}.weight"), file.tensors[&format!("blk.1.{name}.weight")].clone());
    }
    file.check();
}

#[test]
fn qwen_from_before_matrices_were_stacked() {
    let mut file = File::of("qwen4exp");
    file.unstack("attn_qkv_gate", ["attn_qkv", "attn_gate"], 128);
    file.unstack("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 4);
    file.unstack("down_inject", ["down", "inject"], 4);
    file.check();
}

#[test]
fn deepseek_with_a_draft_layer_that_is_only_declared_and_early_keys() {
    let mut file = File::of("deepseek4");
    file.set("nextn_predict_layers", Meta::Int(1));
    file.rename(&[("swiglu_clamp_shexp", ""), ("attention.compress_rope_freq_base", "rope.freq_base_swa")]);
    file.check_graph();
}

#[test]
fn qwen_whose_converter_lost_the_blocks_length() {
    let mut file = File::of("qwen4exp");
    file.set("attention.compress_ratios", Meta::List(vec![Meta::Int(0); 4]));
    file.check_graph();
}
