//! Carries out a plugin's plan for making a GGUF file of a checkpoint in safetensors.

mod vocabulary;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use hearth_plugin::{Checkpoint, Import, Meta, Pick, Source};
use hearth_quant::{Format, encode_q8_0};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::mapping::Mapping;
use crate::{Error, Metadata, Plugins, Result, Tensor, gguf};

/// The files of a checkpoint that are read, beside its weights.
pub(crate) const SETTINGS: [&str; 4] =
    ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

/// An import whose plan is made.
pub(crate) struct Conversion(Import);

impl Conversion {
    /// Reads the [`SETTINGS`] in `folder`, and asks the plugins for a plan.
    pub fn plan(folder: &Path, plugins: &Plugins) -> Result<Option<Conversion>> {
        let [config, tokenizer, settings, template] = SETTINGS.map(|name| {
            let path = folder.join(name);
            match fs::read_to_string(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                text => text.map(Some).map_err(Error::io(&path)),
            }
            .map(|text| (text, path))
        });
        let json = |(text, path): (Option<String>, PathBuf)| {
            serde_json::from_str::<Value>(text.as_deref().unwrap_or("{}"))
                .map_err(|error| Error::bad_file(&path, error))
        };
        let (config, tokenizer, settings) = (json(config?)?, json(tokenizer?)?, json(settings?)?);

        let mut abridged = tokenizer.clone();
        for long in ["/added_tokens", "/model/vocab", "/model/merges"] {
            abridged.pointer_mut(long).map(Value::take);
        }
        let Some(mut plan) = plugins.import(Checkpoint { config: config.clone(), tokenizer: abridged })? else {
            return Ok(None);
        };
        vocabulary::add(&mut plan.metadata, &config, &tokenizer, &settings, template?.0)
            .map_err(|reason| Error::bad_file(&folder.join("tokenizer.json"), reason))?;
        // GGUF's numbers for a file that is mostly Q8_0, and for today's block layouts.
        plan.metadata.insert("general.file_type".into(), Meta::Int(7));
        plan.metadata.insert("general.quantization_version".into(), Meta::Int(2));
        Ok(Some(Conversion(plan)))
    }

    pub fn metadata(&mut self) -> &mut Metadata {
        &mut self.0.metadata
    }

    /// Writes the GGUF file, holding one tensor in memory at a time. `progress` gets the bytes done and in all.
    pub fn write(&self, weights: &[PathBuf], path: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
        let mut stored = BTreeMap::new();
        for path in weights {
            stored.extend(read(&Mapping::open(path)?.bytes()).map_err(|reason| Error::bad_file(path, reason))?);
        }
        let refuse = |reason| Error::Pull(format!("the checkpoint cannot be imported: {reason}"));
        let recipes = self.0.tensors.values().map(|source| Recipe::new(source, &stored));
        let recipes = recipes.collect::<Result<Vec<_>, _>>().map_err(refuse)?;
        let used = self.0.tensors.values().flat_map(names).chain(&self.0.ignored);
        used.for_each(|name| drop(stored.remove(name)));
        if let Some(name) = stored.keys().next() {
            return Err(refuse(format!("the plugin has no use for its tensor {name:?}")));
        }

        let index = self.0.tensors.keys().zip(&recipes);
        let index: Vec<_> = index.map(|(name, recipe)| (name.as_str(), recipe.format, &recipe.shape[..])).collect();
        let total = recipes.iter().map(|recipe| recipe.format.bytes(recipe.shape.iter().product()) as u64).sum();
        let mut done = 0;
        let data = recipes.iter().map(Recipe::bytes).inspect(|bytes| {
            done += bytes.len() as u64;
            progress(done, total);
        });
        let file = File::create(path).map_err(Error::io(path))?;
        gguf::write(&file, &self.0.metadata, &index, data).and_then(|()| file.sync_all()).map_err(Error::io(path))
    }
}

/// The tensors of a safetensors file, with their shapes turned to GGUF's order.
fn read(file: &Bytes) -> Result<Vec<(String, Tensor)>, String> {
    let tensors = SafeTensors::deserialize(file).map_err(|error| error.to_string())?.tensors();
    let convert = tensors.into_iter().map(|(name, view)| {
        let format = match view.dtype() {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => return Err(format!("tensor {name:?} is {other:?}; only F32, F16 and BF16 can be imported")),
        };
        let shape = view.shape().iter().rev().copied().collect();
        Ok((name, Tensor { format, shape, data: file.slice_ref(view.data()) }))
    });
    convert.collect()
}

fn names(source: &Source) -> &[String] {
    match source {
        Source::Quantized(names, _) => names,
        Source::Exact(name, _) => std::slice::from_ref(name),
        Source::Values(_) => &[],
    }
}

/// A checked way to make one tensor.
struct Recipe {
    format: Format,
    shape: Vec<usize>,
    inputs: Vec<Tensor>,
    /// Values in a row: 1 in a vector.
    cols: usize,
    pick: Pick,
}

impl Recipe {
    fn new(source: &Source, stored: &BTreeMap<String, Tensor>) -> Result<Recipe, String> {
        let find = |name| stored.get(name).cloned().ok_or_else(|| format!("it lacks the tensor {name:?}"));
        let mut inputs = names(source).iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let pick = match source {
            Source::Quantized(_, pick) | Source::Exact(_, pick) => pick.clone(),
            Source::Values(values) => {
                let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                inputs.push(Tensor { format: Format::F32, shape: vec![values.len()], data });
                None
            }
        };
        let pick = pick.unwrap_or(Pick { rows: vec![0], period: 1 });
        let first = inputs.first().ok_or("the plugin's plan has a tensor without a source")?;
        let mut shape = first.shape.clone();
        let axis = usize::from(shape.len() > 1);
        let fits = (1..=3).contains(&shape.len())
            && !shape.contains(&0)
            && inputs.iter().all(|input| (&input.shape, input.format) == (&shape, first.format))
            && shape[axis].is_multiple_of(pick.period)
            && pick.rows.iter().max().is_some_and(|&row| row < pick.period);
        if !fits {
            return Err(format!("the shape {shape:?} of {:?} does not fit config.json", names(source)));
        }
        let cols = if axis == 1 { shape[0] } else { 1 };
        shape[axis] = shape[axis] / pick.period * pick.rows.len();
        shape.extend((inputs.len() > 1).then_some(inputs.len()));
        let format = match source {
            Source::Quantized(..) if cols.is_multiple_of(Format::Q8_0.block_len()) => Format::Q8_0,
            Source::Quantized(..) if axis == 1 => first.format,
            _ => Format::F32,
        };
        Ok(Recipe { format, shape, inputs, cols, pick })
    }

    fn bytes(&self) -> Vec<u8> {
        let (mut out, mut values) = (Vec::new(), vec![0.0; self.cols]);
        for Tensor { format, data, .. } in &self.inputs {
            let row_bytes = format.bytes(self.cols);
            for run in data.chunks(row_bytes * self.pick.period) {
                for row in self.pick.rows.iter().map(|row| &run[row * row_bytes..][..row_bytes]) {
                    format.decode(row, &mut values);
                    match self.format {
                        Format::Q8_0 => out.extend_from_slice(&encode_q8_0(&values)),
                        Format::F32 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
                        _ => out.extend_from_slice(row),
                    }
                }
            }
        }
        out
    }
}
