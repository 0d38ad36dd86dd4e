//! Times attention with 16 query heads of 256 on 2 key heads, for the default tiles and those of smaller cards.

use hearth_gpu::attention::{Attention, Call, Shape, Tile};
use hearth_gpu::{Device, PAGE, Part, Parts, Result};
use hearth_quant::Kv;

use crate::{noise, time};

const SHAPE: Shape = Shape { heads: 16, kv_heads: 2, size: 256, window: None, kv: Kv::F16 };
const LAYERS: usize = 10;
const MAX_TOKENS: usize = 16_384;
const MAX_DEPTH: usize = 131_072 + MAX_TOKENS;

/// Sequences, new tokens in each, and the depth before them.
type Step = (usize, usize, usize);

pub fn read(device: &Device) -> Result<()> {
    let steps = [
        (1, 64, 0),
        (1, 4096, 0),
        (1, 16_384, 0),
        (1, 64, 32_768),
        (1, 1024, 32_768),
        (1, 1200, 32_768),
        (1, 4096, 126_976),
    ];
    let rivals = [Tile::new(8, 1, 1, 32, 1, 1), Tile::new(4, 1, 1, 32, 1, 1)];
    println!("us and TFLOP/s, by sequences x tokens @ depth");
    table(device, &steps, &rivals, 2, |(_, len, start)| {
        (len * (2 * start + len + 1) * 2 * SHAPE.heads * SHAPE.size) as f64 / 1e6
    })
}

pub fn write(device: &Device) -> Result<()> {
    let steps = [
        (1, 1, 100),
        (1, 1, 1000),
        (1, 1, 4096),
        (1, 1, 32_768),
        (1, 1, 131_072),
        (4, 1, 300),
        (1, 4, 32_768),
        (1, 8, 32_768),
    ];
    let rivals = [Tile::new(1, 4, 1, 64, 1, 1), Tile::new(1, 2, 1, 32, 1, 2)];
    println!("us and GB/s, by sequences x tokens @ depth");
    table(device, &steps, &rivals, 4 * LAYERS, |(count, _, start)| {
        (count * start * SHAPE.kept().bytes() / PAGE) as f64 / 1e3
    })
}

fn table(device: &Device, steps: &[Step], rivals: &[Tile], calls: usize, work: fn(Step) -> f64) -> Result<()> {
    let stream = device.stream()?;
    let page_bytes = LAYERS * SHAPE.kept().bytes();
    let (pages, q) =
        (noise(device, MAX_DEPTH / PAGE * page_bytes)?, noise(device, MAX_TOKENS * SHAPE.heads * SHAPE.size * 2)?);
    let addresses = Vec::from_iter((0..pages.bytes() as u64).step_by(page_bytes).map(|at| pages.address() + at));
    let (table, out) = (device.buffer_of(&addresses)?, device.alloc(2 * q.bytes())?);

    let row = |name: &str, attention: &Attention| -> Result<()> {
        let scratch = device.alloc(attention.scratch_bytes(MAX_TOKENS))?;
        print!("{name:14}");
        for &(count, len, start) in steps {
            let part = |index: usize| Part {
                first_row: (index * len) as i32,
                len: len as i32,
                start: start as i32,
                pages: table.address() + (index * (start + len).div_ceil(PAGE) * 8) as u64,
                ..Part::default()
            };
            let parts = device.buffer_of(&Vec::from_iter((0..count).map(part)))?;
            let call = |index| Call {
                parts: Parts { address: parts.address(), count, tokens: count * len },
                longest: None,
                layer_offset: index % LAYERS * SHAPE.kept().bytes(),
                q: q.address(),
                out: out.address(),
                scratch: scratch.address(),
                scale: 0.25,
                sinks: None,
            };
            let us = time(&stream, calls, |index| attention.launch(&stream, &call(index)))?;
            print!("{us:9.1} {:4.0} ", work((count, len, start)) / us);
        }
        println!();
        Ok(())
    };
    let heading: String =
        steps.iter().map(|(count, len, start)| format!("{:>14} ", format!("{count}x{len}@{start}"))).collect();
    println!("{:14}{heading}", "tile");
    let mut rows = vec![("default".into(), Attention::new(device.info(), SHAPE)?)];
    rows.push(("q8, as if f16".into(), Attention::new(device.info(), Shape { kv: Kv::Q8, ..SHAPE })?));
    for &tile in rivals.iter().filter(|tile| tile.fits(SHAPE.size, &device.info().capabilities)) {
        let Tile { teams, team, bands, keys, stages, blocks } = tile;
        let name = format!("{teams},{team},{bands},{keys},{stages},{blocks}");
        rows.push((name, Attention::with_tiles(device.info(), SHAPE, &[tile])));
    }
    device.compile(&Vec::from_iter(rows.iter().flat_map(|(_, attention)| attention.sources().to_vec())))?;
    rows.iter().try_for_each(|(name, attention)| row(name, attention))
}
