//! What a plugin sees of a model file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Weight, refuse};

/// The largest size that a file may state, so that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// A file's metadata and tensor index. A plugin gets no arrays of over 4096 values, and so no vocabulary.
///
/// The getters take keys without the architecture's prefix, and tensor names without `.weight`.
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

impl Header {
    /// The value of `general.architecture`, or nothing.
    pub fn architecture(&self) -> &str {
        match self.metadata.get("general.architecture") {
            Some(Meta::Text(name)) => name,
            _ => "",
        }
    }

    /// A setting that the file may leave out.
    pub fn optional<T: FromMeta>(&self, key: &str) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.architecture());
        let read = |meta| {
            T::from_meta(meta).ok_or_else(|| Error(format!("{key} is {:.80}, not {}", format!("{meta:?}"), T::KIND)))
        };
        self.metadata.get(&key).map(read).transpose()
    }

    /// A setting that the file must have.
    pub fn get<T: FromMeta>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error(format!("the key {}.{key} is missing", self.architecture())))
    }

    /// A setting with a default.
    pub fn get_or<T: FromMeta>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A setting for each of `layers` layers, which the file gives as an array or as one value for all.
    pub fn per_layer<T: FromMeta + Clone>(&self, key: &str, layers: usize) -> Result<Vec<T>> {
        let name = format!("{}.{key}", self.architecture());
        match self.metadata.get(&name) {
            Some(Meta::List(all)) if all.len() < layers => {
                refuse!("{name} has {} values for {layers} layers", all.len())
            }
            Some(Meta::List(_)) => self.get(key),
            _ => Ok(vec![self.get(key)?; layers]),
        }
    }

    /// A count or width, which cannot be zero.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, self.get(key)?)
    }

    /// A count or width with a default.
    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        match self.get_or(key, default)? {
            0 => refuse!("{}.{key} is 0", self.architecture()),
            size => Ok(size),
        }
    }

    /// The tensor of exactly this name, if the file has it. It must have this shape.
    pub fn tensor<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        let Some(found) = self.tensors.get(name) else { return Ok(None) };
        // Writers differ in whether they keep sizes of 1 at the end.
        let size = |shape: &[usize], axis| shape.get(axis).copied().unwrap_or(1);
        if (0..N.max(found.shape.len())).any(|axis| size(&shape, axis) != size(&found.shape, axis)) {
            refuse!("tensor {name} has the shape {:?}, but the file's settings call for {shape:?}", found.shape);
        }
        Ok(Some(Weight { tensor: name.into(), rows: None, columns: None }))
    }

    /// A weight that the file may leave out.
    pub fn optional_weight<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        self.tensor(&format!("{name}.weight"), shape)
    }

    /// A weight that the file must have.
    pub fn weight<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        self.optional_weight(name, shape)?.ok_or_else(|| Error(format!("tensor {name}.weight is missing")))
    }

    /// The tensors under `blk.<index>.`.
    pub fn layer(&self, index: usize) -> Layer<'_> {
        Layer { header: self, prefix: format!("blk.{index}.") }
    }
}

/// The tensors of one layer, by the rest of their names.
pub struct Layer<'h> {
    header: &'h Header,
    prefix: String,
}

impl Layer<'_> {
    /// See [`Header::weight`].
    pub fn weight<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        self.header.weight(&format!("{}{name}", self.prefix), shape)
    }

    /// See [`Header::optional_weight`].
    pub fn optional_weight<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Weight>> {
        self.header.optional_weight(&format!("{}{name}", self.prefix), shape)
    }

    /// The tensor `<name>.bias`, if the layer has it.
    pub fn bias(&self, name: &str, len: usize) -> Result<Option<Weight>> {
        self.header.tensor(&format!("{}{name}.bias", self.prefix), [len])
    }

    /// A tensor that the layer must have, whose name does not end in `.weight`.
    pub fn tensor<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Weight> {
        let name = format!("{}{name}", self.prefix);
        self.header.tensor(&name, shape)?.ok_or_else(|| Error(format!("tensor {name} is missing")))
    }

    /// The full names of all its tensors, as for [`Graph::ignored`](crate::Graph::ignored).
    pub fn names(&self) -> Vec<String> {
        let from = self.header.tensors.range(self.prefix.clone()..).map(|(name, _)| name);
        from.take_while(|name| name.starts_with(&self.prefix)).cloned().collect()
    }
}

/// A type that a setting can be read as.
pub trait FromMeta: Sized {
    /// What fits, for an error message.
    const KIND: &str;

    /// The value, if it fits.
    fn from_meta(meta: &Meta) -> Option<Self>;
}

macro_rules! from_meta {
    ($($type:ty, $kind:literal: $pattern:pat => $value:expr;)*) => {$(
        impl FromMeta for $type {
            const KIND: &str = $kind;

            fn from_meta(meta: &Meta) -> Option<Self> {
                if let $pattern = meta { $value } else { None }
            }
        }
    )*};
}

from_meta! {
    bool, "a flag": &Meta::Bool(flag) => Some(flag);
    usize, "a whole number up to 2^24": &Meta::Int(number) => number.try_into().ok().filter(|&size| size <= MAX_SIZE);
    u64, "a whole number": &Meta::Int(number) => number.try_into().ok();
    f32, "a finite float": &Meta::Float(number) => Some(number as f32).filter(|number| number.is_finite());
    String, "text": Meta::Text(text) => Some(text.clone());
}

impl<T: FromMeta> FromMeta for Vec<T> {
    const KIND: &str = "an array of the right type";

    fn from_meta(meta: &Meta) -> Option<Self> {
        if let Meta::List(values) = meta { values.iter().map(T::from_meta).collect() } else { None }
    }
}
