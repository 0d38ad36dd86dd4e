//! What of a model goes where, as far as that is known before it runs.

use std::fmt;

use hearth_models::Gguf;
use serde::Serialize;

use crate::plan::Checked;

/// A model's bytes in each kind of memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Forecast {
    /// The card's name, if any of the model goes there.
    pub card: Option<String>,
    /// Dense weights on the card, with the buffers for writing.
    pub gpu_dense_bytes: usize,
    /// Experts on the card, while conversations are short.
    pub gpu_expert_bytes: usize,
    /// Whether the CPU runs whole layers.
    pub cpu_layers: bool,
    /// What the card leaves to RAM.
    pub ram_bytes: usize,
    /// What RAM cannot hold, and is read when it is needed.
    pub disk_bytes: usize,
    /// Tables of which a token reads a few rows. They stay in the file, and need no room.
    pub table_bytes: usize,
    /// The longest sequence.
    pub context: usize,
}

impl Forecast {
    /// Shares what is not on the card between `ram` bytes and the disk.
    pub(crate) fn with_host(self, file: &Gguf, graph: &Checked, ram: usize) -> Forecast {
        let table_bytes = graph.table_bytes();
        let rest = file_bytes(file).saturating_sub(self.gpu_dense_bytes + self.gpu_expert_bytes + table_bytes);
        Forecast { ram_bytes: rest.min(ram), disk_bytes: rest.saturating_sub(ram), table_bytes, ..self }
    }
}

pub(crate) fn file_bytes(file: &Gguf) -> usize {
    file.mappings().iter().map(|shard| shard.len()).sum()
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [dense, experts, ram, disk] =
            [self.gpu_dense_bytes, self.gpu_expert_bytes, self.ram_bytes, self.disk_bytes]
                .map(|bytes| bytes.div_ceil(1 << 20));
        if let Some(card) = &self.card {
            write!(f, "{dense} MiB of dense weights and {experts} MiB of experts on the {card}, ")?;
        }
        write!(f, "{ram} MiB in RAM")?;
        if self.cpu_layers {
            write!(f, " with {} layers on the CPU", if self.card.is_some() { "the first" } else { "all" })?;
        }
        if self.table_bytes > 0 {
            write!(f, ", {} MiB of tables that are read by row", self.table_bytes.div_ceil(1 << 20))?;
        }
        write!(f, ", and a context of {} tokens; ", self.context)?;
        match disk {
            0 => write!(f, "it fits"),
            _ => write!(f, "{disk} MiB do not fit, and are read from disk when needed, which is much slower"),
        }
    }
}
