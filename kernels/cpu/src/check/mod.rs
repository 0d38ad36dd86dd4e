//! Every kernel against the plain reference, on this CPU.

mod sparse;

use std::sync::Arc;

use hearth_quant::random::{self, values};
use hearth_quant::{Check, Delta, Format, Function, Heads, Kv, Mixing, Route, reference};

use crate::{Kernels, Level, Past, Pool, delta_state_len, page_bytes, ring_tokens, route};

/// Runs every kernel at every level that this CPU has. The shapes leave a remainder wherever one can occur.
pub fn check() -> Vec<Check> {
    let kernels = Level::available().into_iter().map(|level| Kernels::new(Arc::new(Pool::with_level(2, level))));
    let mut checker = Checker { kernels: kernels.collect(), checks: vec![] };
    checker.products();
    checker.experts();
    checker.attention();
    checker.delta_rule();
    checker.sparse_attention();
    checker.selection();
    checker.rows();
    checker.checks
}

struct Checker {
    kernels: Vec<Kernels>,
    checks: Vec<Check>,
}

impl Checker {
    fn case(&mut self, name: String, want: &[f32], run: &dyn Fn(&mut Kernels, &mut [f32])) {
        for kernels in &mut self.kernels {
            let mut got = vec![f32::NAN; want.len()];
            run(kernels, &mut got);
            self.checks.push(Check::compare(format!("{}: {name}", kernels.pool.level()), &got, want));
        }
    }

    fn products(&mut self) {
        for &format in Format::ALL {
            let cols = 601usize.next_multiple_of(format.block_len());
            let matrix = random::matrix(format, 75, cols, 1);
            for tokens in [1, 3, 13, 22] {
                // Some models' activations come close to the end of `f16`, and their sums pass it.
                let x: Vec<_> = values(tokens * cols, 2).iter().map(|x| x * 45_000.0).collect();
                let name = format!("{} product, {tokens} tokens", format.name());
                self.case(name, &reference::product(&matrix, &x), &|kernels, out| {
                    kernels.products(&x, vec![(&matrix, out)])
                });
            }
        }
    }

    fn experts(&mut self) {
        let cases = [
            (Format::Q4_K, Format::Q5_K, 256, 256, 1, Mixing::Softmax),
            (Format::Q8_0, Format::Q5_0, 96, 64, 500, Mixing::Normalized),
            (Format::F16, Format::F32, 50, 37, 19, Mixing::Plain),
        ];
        for (first, last, width, hidden, tokens, mixing) in cases {
            let [gate, up] = [1, 2].map(|seed| random::stack(first, 5, hidden, width, seed));
            let (down, x) = (random::stack(last, 5, width, hidden, 3), values(tokens * width, 4));
            // Rounded ranks have ties.
            let rank: Vec<_> = values(tokens * 5, 5).iter().map(|rank| (rank * 3.0).round()).collect();
            let weights: Vec<_> = values(tokens * 5, 6).iter().map(|weight| weight + 1.5).collect();
            let (mut stacks, mut activation) = ([gate, up, down], Function::Silu.into());
            if mixing != Mixing::Softmax {
                (stacks, activation) =
                    ([0, 1, 2].map(|i| random::biased(stacks[i].clone(), i as u64)), random::LIMITED);
            }
            let stacks = stacks.each_ref();
            let want = reference::experts(stacks, activation, &x, &reference::route(&rank, &weights, 5, 3, mixing));
            self.case(format!("{} experts, {tokens} tokens", first.name()), &want, &|kernels, out| {
                let mut routes = vec![Route::default(); 3 * tokens];
                for (token, routes) in routes.chunks_mut(3).enumerate() {
                    route(token as u32, &rank[token * 5..][..5], &weights[token * 5..], mixing, routes);
                }
                kernels.experts(stacks, activation, &x, &routes, out);
            });
        }
    }

    fn attention(&mut self) {
        let sinks = [3.0, -1.0, 5.0, 0.0, 2.0, 4.0];
        for (heads, kv_heads, size, window, sinks, start, tokens, kv) in [
            (4, 2, 64, None, None, 0, 131, Kv::F16),
            (5, 1, 256, None, None, 600, 1, Kv::F16),
            (6, 2, 40, Some(300), Some(&sinks[..]), 500, 37, Kv::F16),
            (1, 1, 32, Some(3), None, 120, 150, Kv::F16),
            (4, 2, 64, None, None, 300, 1, Kv::Q8),
            (6, 2, 48, None, Some(&sinks[..]), 230, 37, Kv::Q8),
        ] {
            let with = Heads { heads, kv_heads, size, scale: 24.0 / (size as f32).sqrt(), window, sinks };
            let [k, v] = [1, 2].map(|seed| values((start + tokens) * kv_heads * size, seed));
            let q = values((start + tokens) * heads * size, 3);
            let mut kept = [k.clone(), v.clone()];
            kept.iter_mut().for_each(|rows| kv.round(rows));
            let want = reference::attention(&with, &q[start * heads * size..], &kept[0], &kept[1]);
            let name = format!("{kv:?} attention, heads of {size}, {tokens} tokens after {start}");
            self.case(name, &want, &|kernels, out| {
                // Rows that were never written hold NaN.
                let ring = with.window.map(|window| (ring_tokens(window), 1));
                let (page_tokens, pages) = ring.unwrap_or((256, (start + tokens).div_ceil(256)));
                let mut memory = vec![vec![u16::MAX; page_bytes(&with, page_tokens, kv) / 2]; pages];
                let pages: Vec<_> = memory.iter_mut().map(|page| &raw mut *bytemuck::cast_slice_mut(page)).collect();
                let (q, k, v) = (
                    q.split_at(q.len() - out.len()),
                    k.split_at(start * kv_heads * size),
                    v.split_at(start * kv_heads * size),
                );
                let past = |start| Past { pages: &pages, page_tokens, start, kv };
                // SAFETY: the pages are this closure's own.
                unsafe {
                    kernels.attend(&with, &past(0), [q.0, k.0, v.0], &mut q.0.to_vec());
                    kernels.attend(&with, &past(start), [q.1, k.1, v.1], out);
                }
            });
        }
    }

    fn delta_rule(&mut self) {
        for (size, decays_by_key) in [(128, false), (40, false), (72, true)] {
            let (with, tokens) = (Delta { key_heads: 2, heads: 4, size, decays_by_key, epsilon: 1e-6 }, 38);
            let widths = [2 * size, 2 * size, 4 * size, if decays_by_key { 4 * size } else { 4 }, 4];
            let mut inputs: [_; 5] = std::array::from_fn(|input| values(tokens * widths[input], input as u64));
            inputs[3].iter_mut().for_each(|log_decay| *log_decay = -0.2 * log_decay.abs());
            inputs[4].iter_mut().for_each(|beta| *beta = beta.abs());
            let want = reference::delta_rule(&with, &mut vec![0.0; 4 * size * size], inputs.each_ref().map(|x| &x[..]));
            self.case(format!("delta rule, heads of {size}"), &want, &|kernels, out| {
                let mut state = vec![0.0; delta_state_len(&with)];
                for run in [0..20, 20..21, 21..tokens] {
                    let row =
                        |t: usize| std::array::from_fn(|i| &inputs[i][(run.start + t) * widths[i]..][..widths[i]]);
                    kernels.delta_rule(
                        &with,
                        false,
                        &mut state,
                        &row,
                        &mut out[run.start * 4 * size..run.end * 4 * size],
                    );
                }
            });
        }
    }

    fn rows(&mut self) {
        let (x, other): (Vec<_>, _) = (values(150, 1).iter().map(|x| 6.0 * x).collect(), values(150, 2));
        let mut case = |name: &str, want: &dyn Fn(usize) -> f32, run: &dyn Fn(Level, &mut [f32])| {
            self.case(name.into(), &(0..x.len()).map(want).collect::<Vec<_>>(), &|kernels, row| {
                row.copy_from_slice(&x);
                run(kernels.pool.level(), row);
            });
        };
        for function in Function::ALL {
            case(&format!("{function:?}"), &|i| function.of(x[i]), &|level, row| level.apply(row, function));
        }
        case("scale", &|i| x[i] * 3.0, &|level, row| level.scale(row, 3.0));
        case("sum", &|i| x[i] + other[i], &|level, row| level.add(row, &other));
        case("spread product", &|i| x[i] * other[i / 50], &|level, row| level.mul(row, &other[..3]));
        case("added product", &|i| x[i] + x[i] * other[i], &|level, row| level.add_product(row, &x, &other));
        let normed = reference::rms_norm(&x, 75, 0.5, Some(&other[..75]));
        case("norm", &|i| normed[i], &|level, row| level.rms_norm(row, 75, 0.5, Some(&other[..75])));
        for (name, neighbours) in [("rotation of halves", false), ("rotation of neighbours", true)] {
            let want = |i: usize| {
                let (pair, second, apart) =
                    if neighbours { (i % 50 / 2, i % 2, 1) } else { (i % 50 % 20, i % 50 / 20, 20) };
                match (i % 50, second) {
                    (40.., _) => x[i],
                    (_, 0) => x[i] * other[pair] - x[i + apart] * other[20 + pair],
                    _ => x[i] * other[pair] + x[i - apart] * other[20 + pair],
                }
            };
            case(name, &want, &|level, row| level.rotate(row, 50, &other[..40], neighbours));
        }
    }
}
