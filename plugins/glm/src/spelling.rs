//! The published files name keys and tensors in three ways, which their architecture's name does not tell apart. The
//! rest of the plugin uses llama.cpp's names, and finds the file's through these tables.

use hearth_plugin::{Error, Header, Result, Weight, refuse};

const KEYS: &[(&str, &str)] = &[
    ("kda.gate_lower_bound", "ssm.gate_lower_bound"),
    ("kda.gate_lower_bound", "linear_attention.gate_lower_bound"),
    ("kda.head_dim", "linear_attention.head_dimension"),
    ("ssm.conv_kernel", "linear_attention.conv_kernel"),
    ("hyper_connection.count", "attention.hc.mult"),
    ("hyper_connection.sinkhorn_iterations", "attention.hc.sinkhorn_iters"),
    ("hyper_connection.epsilon", "attention.hc.eps"),
    ("attention.indexer.kpool", "attention.indexer.pool_size"),
    ("swiglu_clamp_exp", "swiglu_limit"),
    ("swiglu_clamp_shexp", "swiglu_limit"),
    ("swiglu_clamp_shexp", "swiglu_clamp_exp"),
    ("attention.key_length_mla", "attention.key_length"),
    ("attention.value_length_mla", "attention.value_length"),
    ("rope.dimension_count", "attention.rope_dimension_count"),
];

/// Any of these may also be followed by `.weight`.
const TENSORS: &[(&str, &str)] = &[
    ("indexer_compressor_gate", "indexer.kpool_gate"),
    ("indexer_compressor_gate", "indexer.pool_gate"),
    ("indexer_compressor_ape", "indexer.kpool_ape"),
    ("indexer_compressor_ape", "indexer.pool_ape"),
    ("attn_q", "kda_q"),
    ("attn_k", "kda_k"),
    ("attn_v", "kda_v"),
    ("attn_output", "kda_output"),
    ("ssm_conv1d_q", "kda_q_conv"),
    ("ssm_conv1d_k", "kda_k_conv"),
    ("ssm_conv1d_v", "kda_v_conv"),
    ("ssm_f_a", "kda_f_a"),
    ("ssm_f_b", "kda_f_b"),
    ("ssm_g_a", "kda_g_a"),
    ("ssm_g_b", "kda_g_b"),
    ("ssm_beta", "kda_beta"),
    ("ssm_norm", "kda_o_norm"),
    ("ssm_dt.bias", "kda_dt_bias"),
];

fn spellings<'a>(table: &'a [(&str, &str)], name: &'a str) -> impl Iterator<Item = &'a str> {
    [name].into_iter().chain(table.iter().filter(move |(usual, _)| *usual == name).map(|(_, other)| *other))
}

/// The file's spelling of a key, or the usual one if it has none.
pub fn key<'a>(header: &Header, name: &'a str) -> &'a str {
    let present = |key: &&str| header.metadata.contains_key(&format!("{}.{key}", header.architecture()));
    spellings(KEYS, name).find(present).unwrap_or(name)
}

/// The tensors of one layer, in any spelling.
pub struct Tensors<'h> {
    pub header: &'h Header,
    pub index: usize,
}

impl Tensors<'_> {
    /// A tensor's full name and its sizes other than 1, which writers put in different places.
    pub fn find(&self, name: &str) -> Option<(String, Vec<usize>)> {
        let full = |name| [".weight", ""].map(|suffix| format!("blk.{}.{name}{suffix}", self.index));
        let (name, info) =
            spellings(TENSORS, name).flat_map(full).find_map(|name| self.header.tensors.get_key_value(&name))?;
        Some((name.clone(), squeezed(&info.shape)))
    }

    pub fn get<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        let missing = || Error(format!("tensor blk.{}.{name} is missing, in every known spelling", self.index));
        let (tensor, found) = self.find(name).ok_or_else(missing)?;
        if found != squeezed(&shape) {
            refuse!("tensor {tensor} has the shape {found:?}, but the file's settings call for {shape:?}");
        }
        Ok(Weight { tensor, rows: None, columns: None })
    }
}

fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}
