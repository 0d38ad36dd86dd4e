//! Draft blocks against llama.cpp, and Gemma's assistant against transformers.

use hearth_engine::{FEW, GpuOptions, Runner, RunnerOptions};
use hearth_reference::DRAFTED;

use super::{Files, Sequence};
use crate::{SetUp, TOLERANCE, TOLERANCE_OF_PASSES, card, cpu, emulated, resident};

#[test]
fn guesses_match_on_the_cpu() {
    DRAFTED.into_iter().for_each(|name| check(&cpu(1), name));
}

#[test]
fn guesses_match_from_a_second_file() {
    for name in ["qwen35moe", "qwen4exp", "glm5-next"] {
        check_files(&cpu(1), name, &Files::split(name));
    }
}

#[test]
#[ignore = "slow"]
fn guesses_of_every_kind_match_on_the_emulator() {
    ["gemma4", "deepseek4"].into_iter().for_each(|name| check(&emulated(resident(40)), name));
    for name in ["qwen4exp", "glm5-next"] {
        check_files(&emulated(resident(40)), name, &Files::split(name));
    }
}

#[test]
fn guesses_match_on_the_emulator() {
    check(&emulated(resident(40)), "qwen35moe");
}

#[test]
#[ignore = "slow"]
fn guesses_match_wherever_the_experts_are() {
    check(&emulated(resident(100)), "qwen35");
    check(&emulated(resident(100)), "qwen35moe");
    check(&emulated(GpuOptions { host_driven: true, ..resident(0) }), "qwen35moe");
}

#[test]
#[ignore = "needs a card"]
fn card_guesses_match() {
    check(&card(resident(100)), "qwen35moe");
    DRAFTED.into_iter().for_each(|name| check(&card(resident(40)), name));
}

fn check(set_up: &SetUp, name: &str) {
    check_files(set_up, name, &Files::of(name));
}

/// The tokens between guesses are read in passes and in short steps, which end in a wrong guess.
fn check_files((machine, has_card): &SetUp, name: &str, files: &Files) {
    let (model, prompt) = (files.open(), hearth_reference::expected(name).prompt);
    let mut runner = Runner::load(machine, &model.gguf, &model.graph, &RunnerOptions::default()).unwrap();
    assert!(runner.has_draft_block() && runner.on_card() == *has_card);
    let (mut sequence, mut errors) = (Sequence::new(&mut runner, prompt.len()), vec![]);
    for expected in hearth_reference::guesses(name) {
        let tokens = &prompt[sequence.logits.len()..expected.start];
        if tokens.len() < FEW {
            runner.run(&mut [sequence.part(&[tokens, &[7]].concat(), true)]).unwrap();
            runner.keep(&mut [sequence.part(tokens, false)]).unwrap();
        } else {
            runner.run(&mut [sequence.part(tokens, false)]).unwrap();
        }
        sequence.logits.resize(expected.start, vec![]);
        for (index, (ids, wanted)) in expected.top_ids.iter().zip(&expected.top_logprobs).enumerate() {
            let mut part = sequence.part(&prompt[expected.start + index..][..1], false);
            part.start += index;
            let row = runner.guess(&mut part, index > 0).unwrap();
            let total = row.logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let error = ids.iter().zip(wanted).map(|(&id, want)| (row.logits[id as usize] - total - want).abs());
            errors.extend(error.max_by(f32::total_cmp));
            assert_eq!(row.best(), ids[0], "{name}, guess {index} at {}", expected.start);
        }
    }
    errors.sort_by(f32::total_cmp);
    let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!("{name}, {} guesses: median {median:.1e}, worst {worst:.1e}", errors.len());
    let tolerance = if *has_card { TOLERANCE_OF_PASSES } else { TOLERANCE };
    assert!(median < tolerance.0 && worst < tolerance.1, "{name}: {errors:?}");
}
