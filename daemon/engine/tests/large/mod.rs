//! Activations beyond the range of f16, as Flint's come close to, change no result.

use hearth_models::{Gguf, Model, Plugins};
use hearth_quant::Format;

use super::{SetUp, card, check_model, cpu, emulated, resident};

/// Makes the hidden values of all experts and dense blocks this much larger: about 45,000 as a rule, and up to some
/// millions. The weights still fit in f16.
const FACTOR: f32 = 65536.0;

/// The residual stream grows by the same factor, which every norm takes out again.
fn check(set_up: &SetUp) {
    let file = &hearth_reference::model("flint").gguf;
    let mut tensors = file.tensors().clone();
    for (name, tensor) in &mut tensors {
        if ["token_embd", "attn_output", "ffn_up"].iter().any(|part| name.contains(part)) {
            let mut values = vec![0.0; tensor.shape.iter().product()];
            tensor.format.decode(&tensor.data, &mut values);
            let bytes = Vec::from_iter(values.iter().flat_map(|value| (value * FACTOR).to_le_bytes()));
            (tensor.format, tensor.data) = (Format::F32, bytes.into());
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large.gguf");
    Gguf::write(&path, &file.header().metadata, &tensors).unwrap();
    check_model(
        set_up,
        &Model::open("large", path, &Plugins::load(&[])).unwrap(),
        &hearth_reference::expected("flint"),
    );
}

#[test]
fn on_the_cpu() {
    check(&cpu(1));
}

#[test]
#[ignore = "slow"]
fn emulated_writing_and_reading() {
    check(&emulated(resident(50)));
}

#[test]
#[ignore = "needs a card"]
fn card_writing_and_reading() {
    [0, 50, 100].into_iter().for_each(|percent| check(&card(resident(percent))));
}
