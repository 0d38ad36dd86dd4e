//! Rotary position embedding from GGUF's `rope.*` keys.

use std::f64::consts::TAU;

use crate::blocks::MAX_HEAD_SIZE;
use crate::{Header, Pairing, Result, Rope, refuse};

impl Rope {
    /// The file's rotation for heads of this size, with linear or YaRN scaling and the divisors in `rope_freqs`.
    pub fn read(header: &Header, head_size: usize, pairing: Pairing) -> Result<Rope> {
        Rope::with_base(header, head_size, pairing, header.get_or("rope.freq_base", 1e4)?)
    }

    /// The same with another base.
    pub fn with_base(header: &Header, head_size: usize, pairing: Pairing, base: f32) -> Result<Rope> {
        let ((pairs, _), base) = (pairs_and_base(header, "", head_size)?, f64::from(base));
        if base <= 1.0 {
            refuse!("RoPE cannot have the base {base}");
        }
        let factor = header.get_or("rope.scaling.factor", header.get_or("rope.scale_linear", 0_f32)?)?;
        let factor = if factor > 0.0 { f64::from(factor) } else { 1.0 };
        let mut amplitude = header.get_or("rope.scaling.attn_factor", 1_f32)?;

        // How far each pair is slowed by the factor, from 0 to 1.
        let slowed = match header.get_or("rope.scaling.type", String::from("linear"))?.as_str() {
            "none" => vec![0.0; pairs],
            "linear" => vec![1.0; pairs],
            "yarn" => {
                amplitude *= header.get_or("rope.scaling.yarn_attn_factor", 1.0 + 0.1 * factor.max(1.0).ln() as f32)?;
                yarn_ramp(header, pairs, base)?
            }
            other => refuse!("RoPE scaling of the type {other:?} is not supported"),
        };
        let frequency = |i: usize| base.powf(-(i as f64) / pairs as f64) * (1.0 - slowed[i] + slowed[i] / factor);
        let frequencies = (0..pairs).map(|i| frequency(i) as f32).collect();
        Ok(Rope {
            head_size,
            pairing,
            frequencies,
            divisors: header.optional_weight("rope_freqs", [pairs])?,
            amplitude,
        })
    }

    /// The rotation of layers with a window, where the file gives them their own under keys that end in `_swa`.
    /// It is never scaled.
    pub fn local(header: &Header, head_size: usize, pairing: Pairing) -> Result<Rope> {
        let (pairs, base) = pairs_and_base(header, "_swa", head_size)?;
        let frequencies = (0..pairs).map(|i| base.powf(-(i as f64) / pairs as f64) as f32).collect();
        Ok(Rope { head_size, pairing, frequencies, divisors: None, amplitude: 1.0 })
    }
}

fn pairs_and_base(header: &Header, suffix: &str, head_size: usize) -> Result<(usize, f64)> {
    let turned = header.size_or(&format!("rope.dimension_count{suffix}"), head_size)?;
    let base = f64::from(header.get_or(&format!("rope.freq_base{suffix}"), 1e4_f32)?);
    if turned % 2 != 0 || turned > head_size.min(MAX_HEAD_SIZE) || base <= 1.0 {
        refuse!("RoPE cannot turn {turned} of a head's {head_size} values with the base {base}");
    }
    Ok((turned / 2, base))
}

/// YaRN (Peng et al., 2023) leaves the pairs that turned often in the original context, slows those that hardly
/// turned, and blends in between.
fn yarn_ramp(header: &Header, pairs: usize, base: f64) -> Result<Vec<f64>> {
    let original = header.size_or("rope.scaling.original_context_length", header.size("context_length")?)? as f64;
    let pair_with = |turns: f32| pairs as f64 * (original / (f64::from(turns) * TAU)).ln() / base.ln();
    let mut low = pair_with(header.get_or("rope.scaling.yarn_beta_fast", 32.0)?);
    let mut high = pair_with(header.get_or("rope.scaling.yarn_beta_slow", 1.0)?);
    if header.get_or("rope.scaling.yarn_truncate", true)? {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min((2 * pairs - 1) as f64));
    Ok((0..pairs).map(|i| ((i as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)).collect())
}
