//! What every device's kernels must compute, written plainly with `f64` sums, and the comparison that judges them.
//!
//! All arguments and results are dense rows, one for each token.

use std::fmt;

use crate::{Activation, Delta, Heads, Matrix, Mixing, Route, Stack};

/// How a kernel's output compares with the reference.
#[derive(Clone, Debug)]
pub struct Check {
    /// The kernel and the case.
    pub name: String,
    /// The cosine between the two outputs.
    pub cosine: f64,
    /// What is wrong, if anything.
    pub fault: Option<String>,
}

impl Check {
    /// Judges an output. Fill it with NaN before the kernel runs, so that a value that was never written shows.
    pub fn compare(name: impl Into<String>, got: &[f32], want: &[f32]) -> Check {
        let (ours, theirs) = (dot(got, got).sqrt(), dot(want, want).sqrt());
        let cosine = if got == want { 1.0 } else { dot(got, want) / (ours * theirs) };
        let fault = if got.len() != want.len() || want.is_empty() {
            Some(format!("{} values for {}", got.len(), want.len()))
        } else if let Some(at) = got.iter().position(|value| !value.is_finite()) {
            Some(format!("value {at} is not written or not finite"))
        } else if cosine.is_nan() || cosine < 0.9999 {
            Some(format!("cosine {cosine:.6} is below 0.9999"))
        } else {
            // A cosine is blind to a wrong factor.
            ((ours - theirs).abs() > 0.01 * theirs).then(|| format!("{:.4} times as large", ours / theirs))
        };
        Check { name: name.into(), cosine, fault }
    }

    /// A kernel that gave no output, or a wrong one by another measure.
    pub fn failed(name: impl Into<String>, fault: impl ToString) -> Check {
        Check { name: name.into(), cosine: 0.0, fault: Some(fault.to_string()) }
    }

    /// Whether the kernel is right.
    pub fn passed(&self) -> bool {
        self.fault.is_none()
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.fault {
            None => write!(f, "{}: ok, cosine {:.6}", self.name, self.cosine),
            Some(fault) => write!(f, "{}: FAILED, {fault}", self.name),
        }
    }
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// `matrix · x` for each row of `x`.
pub fn product(matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    let mut out = vec![0.0; x.len() / matrix.cols * matrix.rows];
    let mut weights = vec![0.0; matrix.cols];
    for row in 0..matrix.rows {
        matrix.format.decode(matrix.row(row), &mut weights);
        for (token, x) in x.chunks(matrix.cols).enumerate() {
            out[token * matrix.rows + row] = dot(&weights, x) as f32;
        }
    }
    out
}

/// `x / √(mean(x²) + epsilon)` over each run of `size` values, times the `size` values of `weight`.
pub fn rms_norm(x: &[f32], size: usize, epsilon: f32, weight: Option<&[f32]>) -> Vec<f32> {
    let run = |run: &[f32]| {
        let root = (dot(run, run) / size as f64 + f64::from(epsilon)).sqrt() as f32;
        (0..size).map(|i| run[i] / root * weight.map_or(1.0, |weight| weight[i])).collect::<Vec<_>>()
    };
    x.chunks(size).flat_map(run).collect()
}

/// Causal attention. `k` and `v` hold the whole sequence, and `q` its last tokens.
pub fn attention(with: &Heads, q: &[f32], k: &[f32], v: &[f32]) -> Vec<f32> {
    let size = with.size;
    let start = k.len() / (with.kv_heads * size) - q.len() / (with.heads * size);
    let mut out = Vec::with_capacity(q.len());
    for (index, q) in q.chunks(size).enumerate() {
        let (end, head) = (start + index / with.heads + 1, index % with.heads);
        let seen = end.saturating_sub(with.window.unwrap_or(end))..end;
        let at = |token: usize| (token * with.kv_heads + head / (with.heads / with.kv_heads)) * size;
        let mut scores: Vec<_> = seen.clone().map(|token| dot(q, &k[at(token)..]) * f64::from(with.scale)).collect();
        scores.extend(with.sinks.map(|sinks| f64::from(sinks[head])));
        softmax(&mut scores);
        let mix = |i| seen.clone().zip(&scores).map(|(token, p)| p * f64::from(v[at(token) + i])).sum::<f64>();
        out.extend((0..size).map(|i| mix(i) as f32));
    }
    out
}

fn softmax(scores: &mut [f64]) {
    let max = scores.iter().copied().fold(f64::MIN, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter_mut().for_each(|score| *score = (*score - max).exp() / sum);
}

/// A causal convolution of a whole sequence. `taps` has each channel's in turn, the oldest token's first.
pub fn conv(x: &[f32], channels: usize, taps: &[f32]) -> Vec<f32> {
    let len = taps.len() / channels;
    let value = |at: usize| {
        let taps = taps[at % channels * len..][..len].iter().rev();
        taps.zip((0..=at).rev().step_by(channels)).map(|(tap, at)| tap * x[at]).sum()
    };
    (0..x.len()).map(value).collect()
}

/// The gated delta rule on `[q, k, v, log_decay, beta]`. It advances `state`, indexed `[head][key value][value]`.
pub fn delta_rule(with: &Delta, state: &mut [f32], [q, k, v, log_decay, beta]: [&[f32]; 5]) -> Vec<f32> {
    let size = with.size;
    let mut out = Vec::with_capacity(v.len());
    for (index, v) in v.chunks(size).enumerate() {
        let (token, head) = (index / with.heads, index % with.heads);
        let [q, k] = [q, k].map(|x| {
            let x = &x[(token * with.key_heads + head % with.key_heads) * size..][..size];
            let root = (dot(x, x) + f64::from(with.epsilon)).sqrt();
            x.iter().map(|&x| f64::from(x) / root).collect::<Vec<_>>()
        });
        let state = &mut state[head * size * size..][..size * size];
        let decay = |i| f64::from(log_decay[if with.decays_by_key { index * size + i } else { index }]).exp();
        for j in 0..size {
            let column: Vec<_> = (0..size).map(|i| f64::from(state[i * size + j]) * decay(i)).collect();
            let known: f64 = column.iter().zip(&k).map(|(s, k)| s * k).sum();
            let change = f64::from(beta[index]) * (f64::from(v[j]) - known);
            (0..size).for_each(|i| state[i * size + j] = (column[i] + k[i] * change) as f32);
            let answer: f64 = (0..size).map(|i| f64::from(state[i * size + j]) * q[i]).sum();
            out.push((answer / (size as f64).sqrt()) as f32);
        }
    }
    out
}

/// For each token, the `used` of its `count` experts with the highest `rank`, best first and the first of equals.
pub fn route(rank: &[f32], weights: &[f32], count: usize, used: usize, mixing: Mixing) -> Vec<Route> {
    let mut routes = vec![];
    for (token, (rank, weights)) in (0..).zip(rank.chunks(count).zip(weights.chunks(count))) {
        let mut order: Vec<_> = (0..count).collect();
        order.sort_by(|&a, &b| (rank[b] + 0.0).total_cmp(&(rank[a] + 0.0)));
        let mut factors: Vec<_> = order[..used].iter().map(|&expert| f64::from(weights[expert])).collect();
        let sum: f64 = factors.iter().sum();
        match mixing {
            Mixing::Softmax => softmax(&mut factors),
            Mixing::Normalized => factors.iter_mut().for_each(|factor| *factor /= sum),
            Mixing::Plain => {}
        }
        routes.extend(order.iter().zip(factors).map(|(&e, f)| Route { token, expert: e as u32, factor: f as f32 }));
    }
    routes
}

/// Each token's sum of `factor · down · activation(gate · x, up · x)` over its routes.
pub fn experts([gate, up, down]: [&Stack; 3], activation: Activation, x: &[f32], routes: &[Route]) -> Vec<f32> {
    let mut out = vec![0.0; x.len() / gate.cols * down.rows];
    for route in routes {
        let (token, expert) = (route.token as usize, route.expert as usize);
        let apply = |stack: &Stack, x: &[f32]| {
            let mut row = product(&stack.get(expert), x);
            row.iter_mut().zip(stack.bias(expert).unwrap_or(&[])).for_each(|(value, bias)| *value += bias);
            row
        };
        let [gate, up] = [gate, up].map(|stack| apply(stack, &x[token * gate.cols..][..gate.cols]));
        let hidden: Vec<_> = gate.iter().zip(up).map(|(&gate, up)| activation.of(gate, up)).collect();
        for (out, value) in out[token * down.rows..].iter_mut().zip(apply(down, &hidden)) {
            *out += route.factor * value;
        }
    }
    out
}
