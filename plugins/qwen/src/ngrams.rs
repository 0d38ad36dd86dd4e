//! Qwen4's n-gram memory (PLE): rows of a huge table, found by hashing the last few tokens, join the streams.

use hearth_plugin::Function::{Root, Sigmoid, Silu};
use hearth_plugin::{Builder, Hash, Header, Layer, Ngrams, Result, Trunk, Value, Weight, refuse};

pub struct Memory {
    /// The layers that it precedes.
    pub layers: Vec<usize>,
    table: Weight,
    ngrams: Ngrams,
    /// Values in all the rows of one token.
    width: usize,
    taps: usize,
}

impl Memory {
    /// Reads it from a file that has one.
    pub fn read(header: &Header) -> Result<Option<Memory>> {
        let layers: Vec<usize> = header.get_or("ple.layers", vec![])?;
        if layers.is_empty() {
            return Ok(None);
        }
        let (longest, each) = (header.size("ple.ngram_size")?, header.size("ple.heads_per_ngram")?);
        let list = |key: &str, len: usize| match header.get::<Vec<u64>>(key)? {
            list if list.len() == len => Ok(list),
            list => refuse!("{key} has {} values, where {len} are needed", list.len()),
        };
        let heads = (longest - 1) * each;
        let shares = list("ple.head_offsets", heads)?.into_iter().zip(list("ple.head_vocab_sizes", heads)?);
        let hash = |(head, (first, len)): (usize, (u64, u64))| Hash {
            tokens: 2 + head / each,
            rows: first..first.saturating_add(len),
        };
        let size = header.size("embedding_length_per_layer_input")?;
        let rows = header.tensors.get("per_layer_token_embd.weight").and_then(|table| table.shape.get(1).copied());
        Ok(Some(Memory {
            layers,
            table: header.weight("per_layer_token_embd", [size, rows.unwrap_or(1)])?,
            ngrams: Ngrams {
                multipliers: list("ple.layer_multipliers", longest)?,
                // It is not the tokenizer's.
                boundary: header.get::<usize>("ple.eos_token_id")? as u32,
                hashes: shares.enumerate().map(hash).collect(),
            },
            width: heads * size,
            taps: header.size("ple.conv_kernel")?,
        }))
    }

    /// The `streams` streams in `x`, each with as much of the recalled value as it agrees with the recalled key.
    pub fn apply<'g>(
        &self,
        g: &'g Builder,
        trunk: &Trunk,
        layer: &Layer,
        x: Value<'g>,
        streams: usize,
    ) -> Result<Value<'g>> {
        let (width, all) = (trunk.width, streams * trunk.width);
        let norm = |x: Value<'g>, name| Ok(x.rms_norm(width, layer.weight(name, [all])?, trunk.epsilon));

        let recalled = g.look_up(self.table.clone(), self.ngrams.clone());
        let key = norm(layer.linear("ple_key", recalled, [self.width, all])?, "ple_norm_key")?;
        let agreement = (key * norm(x, "ple_norm_query")?).sum(width, 1) * (width as f32).sqrt().recip();
        let value = layer.linear("ple_value", recalled, [self.width, width])?;
        let y = value.repeat(streams, width) * agreement.apply(Root).apply(Sigmoid);
        let taps = layer.weight("ple_conv1d", [self.taps, all])?;
        Ok(norm(y, "ple_norm_conv")?.dilated_conv(taps, self.ngrams.multipliers.len()).apply(Silu) + y + x)
    }
}
