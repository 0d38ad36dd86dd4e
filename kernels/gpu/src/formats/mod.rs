//! The header `tables.cuh`: the formats' fixed tables, written out from their one definition.

mod cases;

pub(crate) use cases::cases;
use std::sync::LazyLock;

use hearth_quant::tables::{IQ3_S_GRID, IQ3_XXS_GRID, IQ4_VALUES};

pub(crate) static TABLES: LazyLock<String> = LazyLock::new(|| {
    let grids = [("IQ3_XXS_GRID", &IQ3_XXS_GRID[..]), ("IQ3_S_GRID", &IQ3_S_GRID[..])].map(|(name, grid)| {
        let entries: Vec<_> = grid.iter().map(u32::to_string).collect();
        format!("__device__ const u32 {name}[] = {{{}}};\n", entries.join(", "))
    });
    // Small enough to be the operands of byte permutations.
    let words: [u32; 4] = bytemuck::cast(IQ4_VALUES);
    let words = words.iter().enumerate().map(|(i, word)| format!("constexpr u32 IQ4_VALUES_{i} = {word};\n"));
    grids.into_iter().chain(words).collect()
});
