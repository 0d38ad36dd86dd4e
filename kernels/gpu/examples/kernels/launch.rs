//! Times chains of small kernels that each read some weights, as a step of writing does.

use hearth_gpu::{Device, Launch, Result, Source};

use crate::time;

const THREADS: usize = 256;
const WEIGHTS: usize = 1 << 30;

/// Each thread loads `loads` vectors after the wait, having done `ahead` before it.
fn source(loads: usize, ahead: &str, after: &str) -> Source {
    let text = format!(
        "KERNEL({THREADS}) chain(const uint4* weights, u32* x) {{
            constexpr int LOADS = {loads}, BYTES = LOADS * {THREADS} * 16;
            const uint4* mine = weights + blockIdx.x * LOADS * {THREADS};
            uint4 w[LOADS];
            auto load = [&] {{ UNROLL for (int i = 0; i < LOADS; i++) w[i] = load_streaming(mine + i * {THREADS} + threadIdx.x); }};
            auto prefetch = [&](int step) {{
                for (int at = threadIdx.x * step; at < BYTES; at += {THREADS} * step) prefetch_l2((const u8*)mine + at);
            }};
            dependent_release();
            {ahead};
            dependent_wait();
            {after};
            u32 sum = x[threadIdx.x];
            UNROLL for (uint4 v : w) sum = dp4a(v.x, v.y, dp4a(v.z, v.w, sum));
            sum = warp_sum(sum);
            if (threadIdx.x == 0) x[blockIdx.x] = sum;
        }}"
    );
    Source::new("chain", text)
}

pub fn chains(device: &Device) -> Result<()> {
    let (stream, weights, x) = (device.stream()?, device.alloc(WEIGHTS)?, device.alloc(1 << 16)?);
    let ways = [
        ("", "load()"),
        ("load()", ""),
        ("prefetch(128)", "load()"),
        ("prefetch(64)", "load()"),
        ("prefetch(32)", "load()"),
    ];
    let sizes = [2, 8];
    let sources = sizes.iter().flat_map(|&loads| ways.map(|(ahead, after)| source(loads, ahead, after)));
    let kernels = device.compile(&sources.collect::<Vec<_>>())?;
    let blocks = 2 * device.info().sms;
    // KiB of shared memory for even and odd launches. A multiprocessor must drain to change its split with the cache.
    let patterns = [[0, 0], [8, 8], [0, 8], [0, 24], [8, 48], [48, 48], [0, 72]];
    println!("us a kernel, by what it does before its wait and by KiB of shared memory in turn\n{:26}{patterns:?}", "");
    for (index, kernel) in kernels.iter().enumerate() {
        let bytes = blocks * THREADS * 16 * sizes[index / ways.len()];
        print!("{:4.1} MB {:16}", bytes as f64 / 1e6, ways[index % ways.len()].0);
        for pattern in patterns {
            let us = time(&stream, 100, |call| {
                let launch = Launch::new([blocks, 1, 1], THREADS).shared(pattern[call % 2] << 10).dependent();
                stream.launch(kernel, launch, &[&(weights.address() + (call % (WEIGHTS / bytes) * bytes) as u64), &x])
            });
            print!("{:8.2} ", us.unwrap_or(f64::NAN));
        }
        println!();
    }
    Ok(())
}
