//! What a plugin sees of a model file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A file's metadata and tensor index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    /// Metadata by its full key.
    pub metadata: BTreeMap<String, Meta>,
    /// Tensors by name.
    pub tensors: BTreeMap<String, TensorInfo>,
}

/// A metadata value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Meta {
    /// A flag.
    Bool(bool),
    /// An integer of any width.
    Int(i128),
    /// A float of either width.
    Float(f64),
    /// A string.
    Text(String),
    /// An array.
    List(Vec<Meta>),
}

/// An entry of the tensor index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorInfo {
    /// Sizes in GGUF's order: `[in, out, experts]`.
    pub shape: Vec<usize>,
}
