//! Times matrix instructions beside other ones, and async copies by their pattern.

use hearth_gpu::{Device, Launch, Result, Source};

use crate::{noise, time};

const MMA: &str = r#"KERNEL(128, 2) mix(const u32* in, float* out) {
    float c[2][16][4] = {};
    u32 a[2][4], b[16][2], z[8];
    uint4 l[4] = {};
    UNROLL for (int i = 0; i < 8; i++) a[i / 4][i % 4] = in[threadIdx.x + 128 * i], z[i] = in[threadIdx.x + 99 * i];
    UNROLL for (int i = 0; i < 32; i++) b[i / 2][i % 2] = in[threadIdx.x + 128 * (i + 8)];
    u32 at = shared_address(dynamic_shared()) + threadIdx.x * 16;
    u64 start = clock64();
    NO_UNROLL for (int turn = 0; turn < 500; turn++) {
        UNROLL for (int i = 0; i < 128; i++) {
            const int m = ORDER ? i / 16 % 2 : i % 2, n = ORDER ? i % 16 : i / 2 % 16;
            mma(c[m][n], a[m], b[n][0], b[n][1]);
            UNROLL for (int j = 0; j < COUNT; j++) {
                u32& x = z[(i * COUNT + j) % 8];
                const int kind = KIND == 3 ? (i * COUNT + j) % 3 > 0 : KIND;
                if (kind == 0) asm volatile("prmt.b32 %0, %0, %1, 0x4140;" : "+r"(x) : "r"(at));
                if (kind == 1) asm volatile("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(at));
                if (kind == 2) asm volatile("mul.rn.f32 %0, %0, 0f3f800001;" : "+f"(*(float*)&x));
            }
            if (LOADS && i % 4 == 0) {
                uint4& v = l[i / 4 % 4];
                asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                    : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at + i * 16));
            }
        }
    }
    u64 end = clock64();
    float sum = l[0].x + l[1].y + l[2].z + l[3].w;
    UNROLL for (int i = 0; i < 128; i++) sum += c[i / 64][i / 4 % 16][i % 4] + z[i % 8];
    out[1 + threadIdx.x] = sum;
    if (blockIdx.x + threadIdx.x == 0) out[0] = end - start;
}"#;

const COPY: &str = r#"KERNEL(128) mix(const u8* in, float* out) {
    const u32 row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
    u64 start = clock64();
    NO_UNROLL for (int turn = 0; turn < 200; turn++) {
        const u8* from = in + (blockIdx.x % 32 * 256 + row) * STRIDE + turn % 8 * CHUNKS * 16 + chunk * 16;
        UNROLL for (int i = 0; i < 16; i++) {
            copy_async(dynamic_shared() + (16 * i + row) * PITCH + chunk * 16, from + 16 * i * STRIDE);
        }
        copy_commit();
        copy_wait<2>();
    }
    copy_wait();
    if (blockIdx.x + threadIdx.x == 0) out[0] = clock64() - start;
}"#;

pub fn run(device: &Device) -> Result<()> {
    let (stream, input, out) = (device.stream()?, noise(device, 64 << 20)?, device.alloc(1024)?);
    let extras = [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2), (3, 1), (3, 2), (3, 4)];
    let mut cases = vec![];
    for (order, loads, (kind, count)) in (0..4).flat_map(|i| extras.map(|extra| (i / 2, i % 2, extra))) {
        cases.push((format!("ORDER = {order}, LOADS = {loads}, KIND = {kind}, COUNT = {count}"), MMA, 64_000.0));
    }
    for (chunks, stride, pitch) in [(8, 2176, 128), (8, 2176, 144), (8, 2176, 160), (9, 2176, 144), (10, 2176, 160)] {
        cases.push((format!("CHUNKS = {chunks}, STRIDE = {stride}, PITCH = {pitch}"), COPY, 200.0 * 64.0));
    }
    let source = |(constants, text, _): &(_, _, _)| Source::new("mix", format!("constexpr int {constants};\n{text}"));
    let kernels = device.compile(&Vec::from_iter(cases.iter().map(source)))?;
    println!("cycles and ns for an instruction, with 32, 132 and 264 blocks");
    for ((constants, _, count), kernel) in cases.iter().zip(kernels) {
        print!("{constants:42}");
        for blocks in [32, 132, 264] {
            let launch = Launch::new([blocks, 1, 1], 128).shared(100 << 10);
            let us = time(&stream, 2, |_| stream.launch(&kernel, launch, &[&input, &out]))?;
            let (cycles, count) = (stream.read_vec::<f32>(out.address(), 1)?[0], count * blocks.div_ceil(132) as f64);
            print!("{:7.2}{:6.2}", f64::from(cycles) / count, us * 1e3 / count);
        }
        println!();
    }
    Ok(())
}
