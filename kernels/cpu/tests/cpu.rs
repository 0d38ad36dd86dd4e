//! The kernels against the reference, and the pool's promises.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hearth_cpu::{Kernels, Level, Pool};
use hearth_quant::{Format, Function, Route, random};

#[test]
fn every_kernel_matches_the_reference_at_every_level() {
    let checks = hearth_cpu::check();
    let faults: Vec<_> = checks.iter().filter(|check| !check.passed()).map(ToString::to_string).collect();
    assert!(!checks.is_empty() && faults.is_empty(), "{faults:#?}");
}

#[test]
fn functions_are_accurate_out_to_the_extremes() {
    let x: Vec<f32> = (-2000..2000).map(|i| i as f32 / 97.0).chain([-45_000.0, -200.0, 200.0, 45_000.0]).collect();
    for level in Level::available() {
        for function in Function::ALL {
            let mut row = x.clone();
            level.apply(&mut row, function);
            for (&x, got) in x.iter().zip(row) {
                let want = function.of(x);
                assert!(
                    (got - want).abs() <= 5e-7 * want.abs().max(1.0),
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
        Kernels::new(Arc::new(Pool::new(threads))).experts([&gate, &up, &down], Function::Gelu, &x, &routes, &mut out);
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
