//! Where a loaded model's weights and state are, and how its expert cache does.

use serde::Serialize;

/// A runner's placement and counters.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Placement {
    /// Bytes of dense weights that the CPU reads.
    pub cpu_dense_bytes: usize,
    /// The card's side, where one is used.
    pub card: Option<CardStatus>,
}

/// What a model holds on the card.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CardStatus {
    /// The card's name.
    pub name: String,
    /// The most that the process may hold.
    pub budget_bytes: usize,
    /// What this model has allocated: the next three, and the room that they leave.
    pub held_bytes: usize,
    /// Dense weights and the buffers for writing.
    pub dense_bytes: usize,
    /// Resident experts.
    pub expert_bytes: usize,
    /// Sequences' state.
    pub state_bytes: usize,
    /// RAM that is pinned under the model's file.
    pub pinned_bytes: usize,
    /// Whether misses are served through events and not through flags.
    pub host_driven: bool,
    /// For each layer with experts, a `1` for each resident expert and a `0` for each other.
    pub residency: Vec<String>,
    /// Experts that writing steps found on the card.
    pub hits: u64,
    /// Misses that the CPU computed.
    pub cpu_misses: u64,
    /// Misses that the card read over PCIe.
    pub link_misses: u64,
    /// Experts copied into the cache.
    pub admissions: u64,
    /// Bytes a second at which misses are served: over PCIe, and by the CPU in writing steps and in passes.
    pub miss_bandwidths: [f64; 3],
}
