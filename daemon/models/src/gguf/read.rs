//! Parses one GGUF file. No count is believed before it is compared with the bytes that are left.

use bytes::Bytes;
use hearth_plugin::Meta;
use hearth_quant::Format;

use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, MAGIC, Metadata, Tensor, int};

/// Limits that keep a large corrupt file from taking the memory. Real headers have about a million values in 15 MB.
const MAX_HEADER: usize = 256 << 20;
const MAX_VALUES: usize = 4 << 20;
const MAX_ENTRIES: usize = 1 << 18;
const MAX_NAME: usize = 512;
const MAX_NESTING: usize = 4;

type Result<T> = std::result::Result<T, String>;

/// The metadata and the tensors of `file`, or what is wrong with it.
pub fn parse(file: &Bytes) -> Result<(Metadata, Vec<(String, Tensor)>)> {
    let head = &file[..file.len().min(MAX_HEADER)];
    let mut reader = Reader::new(head)?;
    let (metadata, mut entries) = reader.header()?;
    let alignment = int(&metadata, ALIGNMENT_KEY).unwrap_or(DEFAULT_ALIGNMENT as i128);
    if !(8..=1 << 30).contains(&alignment) || alignment.count_ones() != 1 {
        return Err(format!("the alignment of {alignment} is not a power of two from 8 up"));
    }
    let alignment = alignment as usize;
    let data = file.slice((head.len() - reader.rest.len()).next_multiple_of(alignment).min(file.len())..);
    entries.sort_by_key(|(_, entry)| entry.offset);
    let mut end = 0;
    let tensors = entries.into_iter().map(|(name, Entry { format, shape, offset, bytes })| {
        if offset < end || offset % alignment != 0 {
            return Err(format!("tensor {name:?} is misaligned or overlaps another: the file is corrupt"));
        }
        end = offset.saturating_add(bytes);
        if end > data.len() {
            return Err(format!("tensor {name:?} ends past the end of the file: it is truncated or corrupt"));
        }
        Ok((name, Tensor { format, shape, data: data.slice(offset..end) }))
    });
    Ok((metadata, tensors.collect::<Result<_>>()?))
}

/// The metadata of a file of which only the `start` is at hand, or `None` if the header goes on beyond that.
pub fn preview(start: &[u8]) -> Result<Option<Metadata>> {
    let mut reader = Reader::new(start)?;
    match reader.header() {
        Err(_) if reader.ran_out => Ok(None),
        header => Ok(Some(header?.0)),
    }
}

struct Entry {
    format: Format,
    shape: Vec<usize>,
    offset: usize,
    bytes: usize,
}

struct Reader<'f> {
    rest: &'f [u8],
    values_left: usize,
    ran_out: bool,
}

impl<'f> Reader<'f> {
    fn new(file: &'f [u8]) -> Result<Self> {
        Ok(Reader { rest: file.strip_prefix(MAGIC).ok_or("not a GGUF file")?, values_left: MAX_VALUES, ran_out: false })
    }

    fn header(&mut self) -> Result<(Metadata, Vec<(String, Entry)>)> {
        let version = self.u32()?;
        if !(2..=3).contains(&version) {
            return Err(format!("GGUF version {version} is not supported, only little-endian 2 and 3"));
        }
        let tensor_count = self.count("tensors", MAX_ENTRIES)?;
        let mut metadata = Metadata::new();
        for _ in 0..self.count("keys", MAX_ENTRIES)? {
            let key = self.text(MAX_NAME)?;
            let value = self.u32().and_then(|kind| self.value(kind, 0)).map_err(|e| format!("key {key:?}: {e}"))?;
            if metadata.insert(key.clone(), value).is_some() {
                return Err(format!("key {key:?} occurs twice"));
            }
        }
        let mut entries = Vec::new();
        for _ in 0..tensor_count {
            let name = self.text(MAX_NAME)?;
            let entry = self.entry().map_err(|e| format!("tensor {name:?}: {e}"))?;
            entries.push((name, entry));
        }
        Ok((metadata, entries))
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.ran_out = N > self.rest.len();
        let (bytes, rest) = self.rest.split_first_chunk().ok_or("the header ends early: the file is truncated")?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.take()?).try_into().unwrap_or(usize::MAX))
    }

    /// A number of things that follow, each of a byte or more.
    fn count(&mut self, things: &str, limit: usize) -> Result<usize> {
        let count = self.size()?;
        self.ran_out = count > self.rest.len();
        if count > limit || self.ran_out {
            return Err(format!("{count} {things} do not fit the header: the file is truncated or corrupt"));
        }
        Ok(count)
    }

    fn text(&mut self, limit: usize) -> Result<String> {
        let len = self.count("bytes of text", limit)?;
        let (bytes, rest) = self.rest.split_at(len);
        self.rest = rest;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Meta> {
        Ok(match kind {
            0 => Meta::Int(u8::from_le_bytes(self.take()?).into()),
            1 => Meta::Int(i8::from_le_bytes(self.take()?).into()),
            2 => Meta::Int(u16::from_le_bytes(self.take()?).into()),
            3 => Meta::Int(i16::from_le_bytes(self.take()?).into()),
            4 => Meta::Int(u32::from_le_bytes(self.take()?).into()),
            5 => Meta::Int(i32::from_le_bytes(self.take()?).into()),
            6 => Meta::Float(f32::from_le_bytes(self.take()?).into()),
            7 => Meta::Bool(self.take()? != [0]),
            8 => Meta::Text(self.text(MAX_HEADER)?),
            9 if depth == MAX_NESTING => return Err("arrays are nested too deeply".into()),
            9 => {
                let (kind, len) = (self.u32()?, self.count("values", self.values_left)?);
                self.values_left -= len;
                let mut values = Vec::with_capacity(len);
                for _ in 0..len {
                    values.push(self.value(kind, depth + 1)?);
                }
                Meta::List(values)
            }
            10 => Meta::Int(u64::from_le_bytes(self.take()?).into()),
            11 => Meta::Int(i64::from_le_bytes(self.take()?).into()),
            12 => Meta::Float(f64::from_le_bytes(self.take()?)),
            _ => return Err(format!("value type {kind} is unknown: the file is corrupt")),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let rank = self.u32()?;
        if !(1..=4).contains(&rank) {
            return Err(format!("{rank} dimensions are impossible: the file is corrupt"));
        }
        let shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        let id = self.u32()?;
        let format = Format::from_id(id).ok_or_else(|| unknown_format(id))?;
        let blocks = shape[1..].iter().try_fold(shape[0] / format.block_len(), |all, &size| all.checked_mul(size));
        match blocks.and_then(|blocks| blocks.checked_mul(format.block_bytes())) {
            Some(bytes @ 1..) if shape[0] % format.block_len() == 0 => {
                Ok(Entry { format, shape, offset: self.size()?, bytes })
            }
            _ => Err(format!("the shape {shape:?} is impossible for {}: the file is corrupt", format.name())),
        }
    }
}

fn unknown_format(id: u32) -> String {
    // The other types of the GGUF specification that published models use.
    let name = match id {
        34 => " (TQ1_0)",
        35 => " (TQ2_0)",
        40 => " (NVFP4)",
        41 => " (Q1_0)",
        _ => "",
    };
    let known: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
    format!("quant type {id}{name} is not supported; choose a file made of {}", known.join(", "))
}
