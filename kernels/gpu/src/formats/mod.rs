//! The header `tables.cuh`: the formats' fixed tables, written out from their one definition.

mod cases;

pub(crate) use cases::cases;
use std::sync::LazyLock;

use hearth_quant::grids::{IQ1_GRID, IQ2_MAGNITUDES, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID};
use hearth_quant::tables::{IQ3_S_GRID, IQ3_XXS_GRID, IQ4_VALUES, MXFP4_VALUES};

pub(crate) static TABLES: LazyLock<String> = LazyLock::new(|| {
    let list = |words: &[u32]| Vec::from_iter(words.iter().map(u32::to_string)).join(",");
    // With a nibble for each level, an entry is the selector of two byte permutations.
    let selectors = |grid: &[u16]| {
        Vec::from_iter(grid.iter().map(|&entry| (0..8).map(|i| u32::from(entry >> (2 * i) & 3) << (4 * i)).sum()))
    };
    let grids = [
        ("IQ1", selectors(&IQ1_GRID)),
        ("IQ2_XXS", selectors(&IQ2_XXS_GRID)),
        ("IQ2_XS", selectors(&IQ2_XS_GRID)),
        ("IQ2_S", selectors(&IQ2_S_GRID)),
        ("IQ3_XXS", IQ3_XXS_GRID.into()),
        ("IQ3_S", IQ3_S_GRID.into()),
    ];
    let grids = grids.map(|(name, grid)| format!("__device__ const u32 {name}_GRID[] = {{{}}};\n", list(&grid)));
    // These are small enough to be the operands of byte permutations.
    let [a, b, c] = IQ2_MAGNITUDES.map(u8::cast_signed);
    let values = [("IQ4", &IQ4_VALUES[..]), ("MXFP4", &MXFP4_VALUES), ("IQ2", &[a, b, c, 0, -a, -b, -c, 0])];
    let values =
        values.map(|(name, values)| format!("#define {name}_VALUES {}\n", list(&bytemuck::pod_collect_to_vec(values))));
    grids.into_iter().chain(values).collect()
});
