//! Times attention with 16 query heads of 256 on 2 key heads, for the default tiles and their rivals.

use hearth_gpu::attention::{Attention, Call, Shape, Tile};
use hearth_gpu::{Device, PAGE, Part, Result};

use crate::{noise, time};

const SHAPE: Shape = Shape { heads: 16, kv_heads: 2, size: 256 };
const LAYERS: usize = 10;
const MAX_TOKENS: usize = 16_384;
const MAX_DEPTH: usize = 131_072 + MAX_TOKENS;

/// Sequences, new tokens in each, and the depth before them.
type Step = (usize, usize, usize);

pub fn knobs(device: &Device) -> Result<()> {
    let cases =
        Vec::from_iter([4, 12].into_iter().flat_map(|knobs| hearth_gpu::attention::cases_with(device.info(), knobs)));
    let (passed, failed): (Vec<_>, Vec<_>) =
        hearth_gpu::check::run(device, &cases).into_iter().partition(|check| check.passed());
    println!("{} passed, failed: {failed:?}", passed.len());
    Ok(())
}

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
    let main = |knobs| Tile { knobs, ..Tile::new(4, 2, 2, 64, 1) };
    let simple = |keys, knobs| Tile { knobs, ..Tile::new(8, 1, 1, keys, 1) };
    let small = |knobs| Tile { knobs, ..Tile::new(2, 2, 2, 32, 2) };
    let rivals = [
        [2, 16, 32, 48, 33, 34, 8, 40, 42, 4, 5, 12, 13, 132, 140, 0].map(main).to_vec(),
        vec![
            simple(64, 4),
            simple(64, 12),
            simple(32, 32),
            simple(32, 4),
            small(4),
            Tile { knobs: 12, ..Tile::new(4, 2, 2, 32, 1) },
        ],
    ]
    .concat();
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
    let main = |knobs| Tile { knobs, ..Tile::new(1, 4, 1, 64, 2) };
    let one = |knobs| Tile { knobs, ..Tile::new(1, 4, 1, 64, 1) };
    let wide = |knobs| Tile { knobs, ..Tile::new(1, 8, 1, 128, 1) };
    let tall = |teams, blocks, knobs| Tile { knobs, ..Tile::new(teams, 4, 2, 64, blocks) };
    let rivals = [
        main(64),
        main(4),
        main(68),
        one(0),
        one(4),
        one(8),
        one(12),
        wide(4),
        tall(1, 1, 4),
        tall(1, 2, 4),
        tall(1, 1, 12),
        tall(2, 1, 4),
        tall(2, 1, 12),
    ];
    println!("us and GB/s, by sequences x tokens @ depth");
    table(device, &steps, &rivals, 4 * LAYERS, |(count, _, start)| {
        (count * start * SHAPE.page_bytes() / PAGE) as f64 / 1e3
    })
}

fn table(device: &Device, steps: &[Step], rivals: &[Tile], calls: usize, work: fn(Step) -> f64) -> Result<()> {
    let stream = device.stream()?;
    let page_bytes = LAYERS * SHAPE.page_bytes();
    let (pages, q) =
        (noise(device, MAX_DEPTH / PAGE * page_bytes)?, noise(device, MAX_TOKENS * SHAPE.heads * SHAPE.size * 2)?);
    let addresses = Vec::from_iter((0..pages.bytes() as u64).step_by(page_bytes).map(|at| pages.address() + at));
    let (table, out) = (device.buffer_of(&addresses)?, device.alloc(2 * q.bytes())?);

    let row = |name: &str, attention: Attention| -> Result<()> {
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
                parts: parts.address(),
                part_count: count,
                tokens: count * len,
                layer_offset: index % LAYERS * SHAPE.page_bytes(),
                q: q.address(),
                out: out.address(),
                scratch: scratch.address(),
                scale: 0.25,
                window: None,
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
    std::thread::scope(|scope| {
        rivals
            .iter()
            .for_each(|&tile| _ = scope.spawn(move || Attention::with_tiles(device, SHAPE, &[tile]).map(drop)));
    });
    row("default", Attention::new(device, SHAPE)?)?;
    for &tile in rivals.iter().filter(|tile| tile.fits(SHAPE.size, &device.info().capabilities)) {
        let Tile { teams, team, bands, keys, blocks, knobs } = tile;
        row(
            &format!("{teams},{team},{bands},{keys},{blocks}/{knobs}"),
            Attention::with_tiles(device, SHAPE, &[tile])?,
        )?;
    }
    Ok(())
}
