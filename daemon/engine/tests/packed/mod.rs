//! Keys and values in 8 bits: close to transformers on the CPU and on a card, and in smaller pages.

use hearth_engine::Kv;

use super::*;

/// In nats, for the median position. Rounding to 8 bits is some 20 times as coarse as rounding to f16. The kernels' own
/// checks are tight, since their reference rounds likewise.
const FROM_TRANSFORMERS: f32 = 30.0 * TOLERANCE.0;

fn load(machine: &Machine, name: &str, kv: Kv) -> Runner {
    let model = hearth_reference::model(name);
    Runner::load(machine, &model.gguf, &model.graph, &RunnerOptions { kv, ..RunnerOptions::default() }).unwrap()
}

fn check((machine, has_card): &SetUp, names: &[&str]) {
    for name in names {
        let (mut runner, expected) = (load(machine, name, Kv::Q8), hearth_reference::expected(name));
        assert_eq!(runner.on_card(), *has_card);
        let tokens = [&expected.prompt[..], &expected.greedy[..expected.greedy.len() - 1]].concat();
        let (read, other) = (PAGE - 4, Vec::from_iter(tokens.iter().rev().copied()));
        let mut sequences = [(&other, &[5, 1, 2][..]), (&tokens, &[read, 1, 5, 1, 3])]
            .map(|(tokens, steps)| Sequence::new(&mut runner, tokens, steps));
        while step(&mut runner, &mut sequences) {}
        let logits = &sequences[1].logits;
        for (way, positions) in [("read", 0..read), ("written", read..logits.len())] {
            let mut errors = Vec::from_iter(positions.map(|at| error_at(&logits[at], &expected, at)));
            errors.sort_by(f32::total_cmp);
            let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
            println!("{name}, {way}: median {median:.1e}, worst {worst:.1e}");
            // The worst position may have gone to other experts.
            assert!(median < FROM_TRANSFORMERS && worst.is_finite(), "{name}, {way}: {errors:?}");
        }
    }
}

#[test]
fn on_the_cpu() {
    check(&cpu(2), &NAMES);
}

#[test]
#[ignore = "slow"]
fn on_the_emulator() {
    check(&emulated(resident(40)), &["qwen35moe"]);
}

#[test]
fn pages_shrink_and_saved_state_of_one_precision_does_not_fit_the_other() {
    let [whole, packed] = [Kv::F16, Kv::Q8].map(|kv| load(&cpu(1).0, "granitemoe", kv));
    assert_eq!(16 * packed.bytes(Kind::Page), 9 * whole.bytes(Kind::Page));
    assert_ne!(packed.layout(), whole.layout());
}
