//! Times each CPU kernel on random weights:
//! `cargo run --release -p hearth-cpu --example speed -- [THREADS [LEVEL [PART...]]]`.
//!
//! LEVEL is a name such as `AVX2` or `best`, and a PART is a format's name, `pool`, `experts`, `attention` or `delta`.
//! Figures are medians. Weights come from RAM, except for a product's multiply-adds with one token.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hearth_cpu::{Kernels, Level, Past, Pool, Scratch};
use hearth_quant::{Delta, Format, Function, Heads, Kv, Route, Stack, random};

/// More than any cache holds.
const COLD: usize = 768 << 20;

fn main() {
    let threads = argument(1).map_or_else(hearth_cpu::default_threads, |threads| threads.parse().expect("THREADS"));
    let named = Level::available().into_iter().find(|level| Some(level.to_string()) == argument(2));
    let pool = Arc::new(Pool::with_level(threads, named.unwrap_or_else(Level::best)));
    println!("{}; using {threads} threads, {}", hearth_cpu::describe(), pool.level());
    if wanted("pool") {
        // Each piece waits for all others, so every thread must take one.
        let arrived = std::sync::atomic::AtomicUsize::new(0);
        let meet = |round: usize| {
            arrived.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            while arrived.load(std::sync::atomic::Ordering::Relaxed) < (round + 1) * threads {
                std::hint::spin_loop();
            }
        };
        std::thread::sleep(Duration::from_millis(20));
        println!("a job for all threads: {:.2} µs", 1e6 * time(|round| pool.run(threads, &|_| meet(round))));
    }
    let mut kernels = Kernels::new(pool);
    Format::ALL.iter().filter(|format| wanted(format.name())).for_each(|&format| products(&mut kernels, format));
    let parts: [(_, fn(&mut Kernels)); _] = [("experts", experts), ("attention", attention), ("delta", delta)];
    parts.into_iter().filter(|(name, _)| wanted(name)).for_each(|(_, part)| part(&mut kernels));
}

fn argument(index: usize) -> Option<String> {
    std::env::args().nth(index)
}

fn wanted(part: &str) -> bool {
    argument(3).is_none() || std::env::args().skip(3).any(|name| name == part)
}

/// Seconds for a call, which is told its number.
fn time(mut call: impl FnMut(usize)) -> f64 {
    let (begin, mut times) = (Instant::now(), vec![]);
    while times.len() < 3 || begin.elapsed() < Duration::from_millis(60) {
        let start = Instant::now();
        call(times.len());
        times.push(start.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// One matrix, repeated to fill `bytes`.
fn stack(format: Format, rows: usize, cols: usize, bytes: usize) -> Stack {
    let one = random::stack(format, 1, rows, cols, 1);
    let count = bytes / one.stride;
    Stack { count, data: one.data.repeat(count).into(), ..one }
}

fn products(kernels: &mut Kernels, format: Format) {
    let (x, stack, mut out) = (random::values(512 * 2048, 1), stack(format, 4096, 2048, COLD / 3), Scratch::default());
    let mut run = |tokens: usize, cycle: usize| {
        time(|n| kernels.products(&x[..tokens * 2048], vec![(&stack.get(n % cycle), out.take(tokens * 4096))]))
    };
    print!(
        "{:8}{:5.1} GB/s; G multiply-adds/s by tokens:",
        format.name(),
        stack.stride as f64 / run(1, stack.count) / 1e9
    );
    for tokens in [1, 4, 8, 9, 16, 64, 512] {
        let seconds = run(tokens, if tokens == 1 { 1 } else { stack.count });
        print!("  {tokens}:{:4.0}", (tokens * 4096 * 2048) as f64 / seconds / 1e9);
    }
    println!();
}

fn experts(kernels: &mut Kernels) {
    let (x, mut out) = (random::values(512 * 2048, 1), Scratch::default());
    for (first, last) in [(Format::Q4_K, Format::Q5_K), (Format::IQ3_XXS, Format::IQ4_XS)] {
        let [gate, up] = [(); 2].map(|()| stack(first, 512, 2048, COLD / 3));
        let down = stack(last, 2048, 512, COLD / 3);
        for (tokens, used, among) in [(1, 1, 1), (1, 2, 2), (1, 3, 3), (1, 8, 8), (64, 8, 100), (512, 8, 256)] {
            let (mut routes, mut rng) = (vec![], fastrand::Rng::with_seed(1));
            for token in 0..tokens {
                let experts = rng.choose_multiple(0..among, used);
                routes.extend(experts.into_iter().map(|expert| Route { token, expert, factor: 0.5 }));
            }
            let (x, out) = (&x[..tokens as usize * 2048], out.take(tokens as usize * 2048));
            let seconds = time(|_| {
                routes.iter_mut().for_each(|route| route.expert = (route.expert + among) % down.count as u32);
                kernels.experts([&gate, &up, &down], Function::Silu.into(), x, &routes, out);
            });
            let rate = (among as usize * (2 * gate.stride + down.stride)) as f64 / seconds / 1e9;
            println!("{first:?} experts: {among} for {tokens} tokens: {:.1} µs, {rate:.1} GB/s", seconds * 1e6);
        }
    }
}

fn attention(kernels: &mut Kernels) {
    let shapes = [(16, 8, 64), (32, 8, 128), (16, 2, 256)];
    for (kept, (heads, kv_heads, size)) in [Kv::F16, Kv::Q8].into_iter().flat_map(|kv| shapes.map(|it| (kv, it))) {
        let with = Heads { heads, kv_heads, size, scale: 0.1, window: None, sinks: None };
        let (bytes, mut memory) = (hearth_cpu::page_bytes(&with, 256, kept), Scratch::default());
        let memory = memory.take::<u8>(COLD / 3);
        memory.fill(0x2c);
        let pages: Vec<_> = memory.chunks_exact_mut(bytes).map(std::ptr::from_mut).collect();
        let (x, mut out) = (random::values(256 * heads * size, 1), Scratch::default());
        let [writing, reading] = [1, 256].map(|tokens| {
            let (q, kv) = (&x[..tokens * heads * size], &x[..tokens * kv_heads * size]);
            time(|n| {
                let past =
                    Past { pages: &pages[n % (pages.len() / 17) * 17..], page_tokens: 256, start: 4096, kv: kept };
                // SAFETY: the pages are this function's own.
                unsafe { kernels.attend(&with, &past, [q, kv, kv], out.take(q.len())) };
            })
        });
        let (bytes, sums) = (16.0 * bytes as f64 / 1e9, (256 * 4224 * 2 * heads * size) as f64 / 1e9);
        let (writing, reading) = (bytes / writing, sums / reading);
        println!(
            "{kept:?} attention at 4096, {heads}/{kv_heads} heads of {size}: {writing:.1} GB/s, {reading:.0} G multiply-adds/s"
        );
    }
}

fn delta(kernels: &mut Kernels) {
    let with = Delta { key_heads: 16, heads: 32, size: 128, decays_by_key: false, epsilon: 1e-6 };
    let (x, mut state, mut out) = (random::values(256 * 8192, 1), Scratch::default(), Scratch::default());
    let inputs = |t: usize| [&x[t * 8192..], &x[t * 8192 + 2048..], &x[t * 8192 + 4096..], &[-0.1; 32], &[0.5; 32]];
    let state = state.take(hearth_cpu::delta_state_len(&with));
    for tokens in [1, 256] {
        let seconds = time(|_| kernels.delta_rule(&with, false, state, &inputs, out.take(tokens * 4096)));
        println!("delta rule, {tokens} tokens: {:.1} µs each", seconds * 1e6 / tokens as f64);
    }
}
