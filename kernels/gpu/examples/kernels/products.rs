//! Times the dense products and the routed experts of reading, by default and with each tile forced.

use hearth_gpu::check::padded;
use hearth_gpu::tile::{Family, Tile};
use hearth_gpu::{Columns, Device, Epilogue, Experts, ExpertsShape, Gemm, MatrixShape, Result, Routing};
use hearth_quant::Format::{self, *};
use hearth_quant::{Function, Mixing, random};

use crate::{noise, repeated, time};

const MAX_TOKENS: usize = 8192;
const TOKENS: [usize; 5] = [64, 256, 1024, 4096, MAX_TOKENS];
/// Matrices take turns in an area of this size, so that they come from memory and not from the cache.
const AREA: usize = 160 << 20;

pub fn dense(device: &Device) -> Result<()> {
    let tiles = [Tile::new(128, 4, 1, 2), Tile::new(64, 4, 1, 3), Tile::new(64, 2, 2, 1), Tile::new(32, 1, 4, 1)];
    let shapes = [
        (Q8_0, 8192, 2048),
        (Q8_0, 2048, 4096),
        (Q8_0, 512, 2048),
        (F32, 256, 2048),
        (F32, 32, 2048),
        (Q4_K, 8192, 2048),
        (Q6_K, 8192, 2048),
    ];
    let (stream, x, out) =
        (device.stream()?, noise(device, MAX_TOKENS * 4096 * 2)?, device.alloc(MAX_TOKENS * 8192 * 4)?);
    println!("us for {TOKENS:?} tokens, and TFLOP/s for the last; tiles are tokens,warps,slices,blocks");
    for (format, rows, cols) in shapes {
        let (shape, end) = (MatrixShape { format, rows, cols }, Epilogue::store(rows));
        let mut gemms = vec![("default".to_string(), Gemm::new(device.info(), shape, &end)?)];
        for tile in tiles {
            gemms.push((name(tile), Gemm::with_tiles(device.info(), shape, &end, &[tile])?));
        }
        device.compile(&Vec::from_iter(gemms.iter().flat_map(|(_, gemm)| gemm.sources().to_vec())))?;
        let matrix = padded(&random::matrix(format, rows, cols, 1).data);
        let area = repeated(device, &matrix, AREA)?;
        println!("{format:?} {rows} x {cols}");
        for (name, gemm) in gemms {
            print!("  {name:14}");
            for tokens in TOKENS {
                let at = |call: usize| area.address() + (call % (AREA / matrix.len()) * matrix.len()) as u64;
                let us = time(&stream, if tokens > 1024 { 2 } else { 16 }, |call| {
                    gemm.launch(&stream, at(call), x.address(), tokens, &[&out])
                })?;
                print!("{us:7.1}");
                if tokens == MAX_TOKENS {
                    println!("{:5.0}", (2 * tokens * rows * cols) as f64 / us / 1e6);
                }
            }
        }
    }
    Ok(())
}

pub fn experts(device: &Device) -> Result<()> {
    println!("us of routing, gate and up, and down for {TOKENS:?} tokens, and TFLOP/s for the last");
    [[Q4_K, Q4_K, Q5_K], [IQ3_XXS, IQ3_XXS, IQ4_XS]].into_iter().try_for_each(|formats| experts_in(device, formats))
}

fn experts_in(device: &Device, formats: [Format; 3]) -> Result<()> {
    let tiles: [(Tile, &[usize]); _] =
        [(Tile::new(128, 4, 1, 2), &[32, 64, 96]), (Tile::new(64, 4, 1, 3), &[8, 16, 32, 48])];
    let (count, used, width, hidden, all) = (256, 8, 2048, 512, Columns::all(256));
    let matrices = formats.map(|format| padded(&random::matrix(format, hidden, width, 1).data));
    let offsets = [0, matrices[0].len(), matrices[0].len() + matrices[1].len()];
    let shape = ExpertsShape {
        count,
        used,
        width,
        hidden,
        mixing: Mixing::Softmax,
        activation: Function::Silu.into(),
        biased: false,
        in_units: false,
        formats,
        offsets,
        rank: all,
        weights: all,
    };
    let mut variants = vec![("default".to_string(), Experts::new(device.info(), shape)?)];
    for (tile, narrower) in tiles {
        variants.push((name(tile), Experts::with_tiles(device.info(), shape, &[Family { tile, narrower, from: 0 }])?));
    }
    device.compile(&Vec::from_iter(variants.iter().flat_map(|(_, experts)| experts.sources().to_vec())))?;

    let (stream, slot) = (device.stream()?, matrices.concat());
    let slots = repeated(device, &slot, count * slot.len())?;
    let table =
        device.buffer_of(&Vec::from_iter((0..count).map(|expert| slots.address() + (expert * slot.len()) as u64)))?;
    // Skewed as trained routers are: a quarter of the experts get about two thirds of the tokens.
    let bell =
        |len, seed| Vec::from_iter(random::values(3 * len, seed).chunks(3).map(|three| three.iter().sum::<f32>()));
    let (favour, own) = (bell(count, 1), bell(MAX_TOKENS * count, 2));
    let rank = device
        .buffer_of(&Vec::from_iter(own.iter().zip(favour.iter().cycle()).map(|(own, favour)| own + 0.55 * favour)))?;
    let (x, out) = (noise(device, MAX_TOKENS * width * 2)?, device.alloc(MAX_TOKENS * used * width * 4)?);
    let (ids, factors, counts) =
        (device.alloc(MAX_TOKENS * used * 4)?, device.alloc(MAX_TOKENS * used * 4)?, device.alloc(count * 4)?);
    println!("{formats:?}");
    for (name, experts) in variants {
        let scratch = device.alloc(experts.scratch_bytes(MAX_TOKENS))?;
        print!("  {name:12}");
        for tokens in TOKENS {
            let [ids, factors, counts, scratch] = [&ids, &factors, &counts, &scratch].map(|buffer| buffer.address());
            let routing = Routing { tokens, ids, factors, counts, scratch, biases: [0; 3], scales: 0, units: 0 };
            let route = time(&stream, 2, |_| experts.route(&stream, &routing, rank.address(), rank.address()))?;
            let product =
                |half, rows| time(&stream, 2, |_| experts.product(half, &stream, &routing, table.address(), rows));
            let (up, down) = (product(0, x.address())?, product(1, out.address())?);
            print!(" |{route:3.0}{up:5.0}{down:5.0}");
            if tokens == MAX_TOKENS {
                println!("{:5.0}", (6 * tokens * used * width * hidden) as f64 / (up + down) / 1e6);
            }
        }
    }
    Ok(())
}

fn name(Tile { tokens, warps, slices, blocks, .. }: Tile) -> String {
    format!("{tokens},{warps},{slices},{blocks}")
}
