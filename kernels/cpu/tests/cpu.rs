//! The kernels against the reference, and the pool's promises.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hearth_cpu::{Kernels, Level, Past, Pool};
use hearth_quant::{Check, Format, Function, Heads, Kv, Matrix, Route, random, reference};

#[test]
fn every_kernel_matches_the_reference_at_every_level() {
    let checks = hearth_cpu::check();
    let faults: Vec<_> = checks.iter().filter(|check| !check.passed()).map(ToString::to_string).collect();
    assert!(!checks.is_empty() && faults.is_empty(), "{faults:#?}");
}

fn at_every_level() -> impl Iterator<Item = Kernels> {
    Level::available().into_iter().map(|level| Kernels::new(Arc::new(Pool::with_level(2, level))))
}

#[test]
fn products_of_any_shape_are_right_in_every_value() {
    let mut rng = fastrand::Rng::with_seed(1);
    for seed in 0..150 {
        let format = Format::ALL[seed as usize % Format::ALL.len()];
        let cols = rng.usize(1..[100, 1400][seed as usize % 2]).next_multiple_of(format.block_len());
        let (rows, tokens) = if seed % 30 == 0 { (3, 530) } else { (rng.usize(1..70), rng.usize(1..20)) };
        let matrix = random::matrix(format, rows, cols, seed);
        // These survive quantization, so only the order of sums differs from the reference.
        let x: Vec<_> = (0..tokens * cols).map(|at| if at % 32 == 0 { 127 } else { rng.i8(-127..) }.into()).collect();
        let want = reference::product(&matrix, &x);
        for mut kernels in at_every_level() {
            let mut got = vec![f32::NAN; want.len()];
            kernels.products(&x, vec![(&matrix, &mut got)]);
            let close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 2e-3);
            assert!(close, "{format:?}, {rows} × {cols}, {tokens} tokens");
        }
    }
}

#[test]
fn the_largest_codes_overflow_nothing() {
    for &format in Format::ALL.iter().filter(|format| !format.is_float()) {
        // With these bytes, nearly every format's scale is finite.
        for (byte, tokens) in [0x00, 0x80, 0xbb, 0xfb].into_iter().flat_map(|byte| [(byte, 1), (byte, 14)]) {
            let matrix = Matrix { format, cols: 256, rows: 1, data: vec![byte; format.bytes(256)].into() };
            let x = vec![1.0; tokens * 256];
            let want = reference::product(&matrix, &x);
            for mut kernels in at_every_level().filter(|_| want[0].is_finite()) {
                let mut got = vec![f32::NAN; tokens];
                kernels.products(&x, vec![(&matrix, &mut got)]);
                let check = Check::compare(format!("{format:?} of {byte:#x}"), &got, &want);
                assert!(check.passed(), "{check}");
            }
        }
    }
}

#[test]
fn attention_of_any_shape_is_right_in_every_value() {
    let mut rng = fastrand::Rng::with_seed(2);
    for seed in 0..26 {
        let (kv, size) = if seed < 20 { (Kv::F16, rng.usize(1..50)) } else { (Kv::Q8, 16 * rng.usize(1..5)) };
        let (kv_heads, group) = (rng.usize(1..3), rng.usize(1..9));
        let (sinks, window) = (random::values(kv_heads * group, seed), rng.bool().then(|| rng.usize(1..400)));
        let sinks = rng.bool().then_some(&sinks[..]);
        let with = Heads { heads: kv_heads * group, kv_heads, size, scale: 0.7, window, sinks };
        let steps = [rng.usize(1..600), 1, rng.usize(1..30)];
        let (tokens, widths) = (steps.iter().sum::<usize>(), [with.heads, kv_heads, kv_heads].map(|n| n * size));
        let [q, k, v] = [0, 1, 2].map(|i| random::values(tokens * widths[i], 3 * seed + i as u64));
        let mut kept = [k.clone(), v.clone()];
        kept.iter_mut().for_each(|rows| kv.round(rows));
        let want = reference::attention(&with, &q[(steps[0] - 1) * widths[0]..], &kept[0], &kept[1]);
        for mut kernels in at_every_level() {
            let mut memory = vec![vec![u16::MAX; hearth_cpu::page_bytes(&with, 256, kv) / 2]; 3];
            let pages: Vec<_> = memory.iter_mut().map(|page| &raw mut *bytemuck::cast_slice_mut(page)).collect();
            let (mut got, mut start) = (vec![f32::NAN; q.len()], 0);
            for len in steps {
                let rows = |i: usize| start * widths[i]..(start + len) * widths[i];
                let (past, inputs) =
                    (Past { pages: &pages, page_tokens: 256, start, kv }, [&q[rows(0)], &k[rows(1)], &v[rows(2)]]);
                // SAFETY: the pages are this test's own.
                unsafe { kernels.attend(&with, &past, inputs, &mut got[rows(0)]) };
                start += len;
            }
            let close = got.iter().rev().zip(want.iter().rev()).all(|(got, want)| (got - want).abs() < 2e-3);
            assert!(close, "{with:?} in {kv:?}, steps of {steps:?}");
        }
    }
}

#[test]
fn functions_are_accurate_out_to_the_extremes() {
    let x: Vec<f32> = (-2000..2000).map(|i| i as f32 / 97.0).chain([-45_000.0, -200.0, 200.0, 45_000.0]).collect();
    for level in Level::available() {
        for function in Function::ALL {
            let mut row = x.clone();
            level.apply(&mut row, function);
            for (&x, got) in x.iter().zip(row) {
                // The exponential is held to 2¹⁰⁰, and magnifies the rounding of its argument.
                let (want, limit) = match function {
                    Function::Exp => (function.of(x).min(2_f32.powi(100)), 5e-7 * x.clamp(1.0, 21.0)),
                    _ => (function.of(x), 5e-7),
                };
                assert!(
                    (got - want).abs() <= limit * want.abs().max(1.0),
                    "{level} {function:?}({x}): {got} for {want}"
                );
            }
        }
    }
}

#[test]
fn experts_depend_on_neither_threads_nor_the_order_of_routes() {
    let [gate, up, down] = [1, 2, 3].map(|seed| random::stack(Format::Q4_K, 9, 256, 256, seed));
    let x = random::values(41 * 256, 4);
    let mut routes: Vec<_> =
        (0..120).map(|i| Route { token: i / 3, expert: i % 3 * 3 + i / 50, factor: 0.3 }).collect();
    let outputs = [1, 2, 7].map(|threads| {
        fastrand::Rng::with_seed(threads as u64).shuffle(&mut routes);
        let mut out = vec![f32::NAN; x.len()];
        Kernels::new(Arc::new(Pool::new(threads))).experts(
            [&gate, &up, &down],
            Function::Gelu.into(),
            &x,
            &routes,
            &mut out,
        );
        out
    });
    assert!(outputs[0] == outputs[1] && outputs[0] == outputs[2]);
    assert_eq!(outputs[0][40 * 256..], [0.0; 256], "a token without routes");
}

#[test]
fn each_piece_runs_once_with_more_threads_than_cores_and_two_callers() {
    let pool = Pool::new(2 * hearth_cpu::default_threads() + 1);
    let call = || {
        for count in (0..3000).map(|job| job % 70) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|piece| _ = runs[piece].fetch_add(1, Ordering::Relaxed));
            assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
        }
    };
    std::thread::scope(|scope| _ = [scope.spawn(call), scope.spawn(call)]);
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
    let pool = Pool::new(3);
    let fail = std::panic::AssertUnwindSafe(|| pool.run(50, &|piece| assert_ne!(piece, 40)));
    assert!(std::panic::catch_unwind(fail).is_err());
    let mut rows = vec![0; 100_000];
    pool.rows(&mut rows, 10, &|index, row| row.fill(index));
    assert!(rows.iter().enumerate().all(|(at, &index)| index == at / 10));
}
