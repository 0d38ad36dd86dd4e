//! Writes GGUF version 3.
//!
//! [`Meta`] has no widths, so numbers take those that other readers expect: `u32` alone, `i32` in arrays, `f32`,
//! and 64 bits where these are too narrow.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use hearth_plugin::Meta;
use hearth_quant::Format;

use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, Gguf, MAGIC, Metadata, Tensor};
use crate::{Error, Result};

impl Gguf {
    /// Writes a file.
    pub fn write(path: impl AsRef<Path>, metadata: &Metadata, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        let index: Vec<_> = tensors.iter().map(|(name, t)| (name.as_str(), t.format, &t.shape[..])).collect();
        let write = || write(&File::create(&path)?, metadata, &index, tensors.values().map(|t| &t.data));
        write().map_err(Error::io(path.as_ref()))
    }
}

/// Writes the tensors of `index`, taking the bytes of one at a time from `data`.
pub(crate) fn write(
    file: &File,
    metadata: &Metadata,
    index: &[(&str, Format, &[usize])],
    data: impl Iterator<Item = impl AsRef<[u8]>>,
) -> io::Result<()> {
    let metadata: Vec<_> = metadata.iter().filter(|(key, _)| *key != ALIGNMENT_KEY).collect();
    let mut header = Encoder(MAGIC.into());
    header.u32(3);
    header.size(index.len());
    header.size(metadata.len());
    for (key, value) in metadata {
        let kind = kind(std::slice::from_ref(value), false);
        header.text(key);
        header.u32(kind);
        header.value(kind, value);
    }
    let bytes = |format: Format, shape: &[usize]| format.bytes(shape.iter().product());
    let mut offset = 0;
    for &(name, format, shape) in index {
        header.text(name);
        header.u32(shape.len() as u32);
        shape.iter().for_each(|&size| header.size(size));
        header.u32(format as u32);
        header.size(offset);
        offset += bytes(format, shape).next_multiple_of(DEFAULT_ALIGNMENT);
    }

    let mut out = BufWriter::new(file);
    let mut padded = |bytes: &[u8]| {
        out.write_all(bytes)?;
        out.write_all(&[0; DEFAULT_ALIGNMENT][..bytes.len().wrapping_neg() % DEFAULT_ALIGNMENT])
    };
    padded(&header.0)?;
    for (&(name, format, shape), data) in index.iter().zip(data) {
        if data.as_ref().len() != bytes(format, shape) {
            return Err(io::Error::other(format!("the bytes of tensor {name:?} do not match its shape")));
        }
        padded(data.as_ref())?;
    }
    out.flush()
}

/// The type id that holds all of `values`, which are of one variant.
fn kind(values: &[Meta], in_array: bool) -> u32 {
    let fit =
        |min: i64, max: i128| values.iter().all(|v| matches!(*v, Meta::Int(n) if (min.into()..=max).contains(&n)));
    match values.first() {
        Some(Meta::Int(_)) if !in_array && fit(0, u32::MAX.into()) => 4,
        Some(Meta::Int(_)) if fit(i32::MIN.into(), i32::MAX.into()) => 5,
        Some(Meta::Int(_)) if fit(0, u64::MAX.into()) => 10,
        Some(Meta::Int(_)) => 11,
        Some(Meta::Float(_)) => 6,
        Some(Meta::Bool(_)) => 7,
        Some(Meta::Text(_)) | None => 8,
        Some(Meta::List(_)) => 9,
    }
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn u32(&mut self, value: u32) {
        self.0.extend(value.to_le_bytes());
    }

    fn size(&mut self, size: usize) {
        self.0.extend((size as u64).to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.size(text.len());
        self.0.extend(text.as_bytes());
    }

    fn value(&mut self, id: u32, value: &Meta) {
        match value {
            Meta::Bool(flag) => self.0.push(u8::from(*flag)),
            Meta::Int(number) => self.0.extend(&number.to_le_bytes()[..if id < 10 { 4 } else { 8 }]),
            Meta::Float(number) => self.0.extend((*number as f32).to_le_bytes()),
            Meta::Text(text) => self.text(text),
            Meta::List(values) => {
                let id = kind(values, true);
                self.u32(id);
                self.size(values.len());
                values.iter().for_each(|value| self.value(id, value));
            }
        }
    }
}
