//! Too little GPU memory or RAM, on the emulator: a model still runs, rightly and within its limits.

use hearth_engine::{Fit, Forecast};

use super::*;

const MIB: usize = 1 << 20;
const NAME: &str = "qwen35moe";
const OPTIONS: RunnerOptions = RunnerOptions { context: Some(2 * PAGE), kv: hearth_engine::Kv::F16 };

/// The emulator refuses any allocation past its `memory`.
fn machine(memory: usize, vram_mib: Option<usize>, gpu: GpuOptions) -> (Machine, Device) {
    let options = Options { cache_dir: env!("CARGO_TARGET_TMPDIR").into(), nvrtc: None };
    let device = Device::emulated(Emulation { memory, ..Emulation::default() }, &options);
    let options = MachineOptions { threads: Some(1), vram_mib, gpu, ..MachineOptions::default() };
    (Machine::with_device(&options, &device).unwrap(), device)
}

fn forecast(machine: &Machine) -> Forecast {
    let model = hearth_reference::model(NAME);
    Runner::forecast(machine, &model.gguf, &model.graph, &OPTIONS).unwrap()
}

fn load(machine: &Machine) -> Runner {
    let (model, foreseen) = (hearth_reference::model(NAME), forecast(machine));
    let runner = Runner::load(machine, &model.gguf, &model.graph, &OPTIONS).unwrap();
    assert_eq!(runner.placed(), &foreseen);
    runner
}

/// Reads the prompt in the longest passes that the runner allows, and writes the reply.
fn answer(runner: &mut Runner, mut after_step: impl FnMut()) {
    let expected = hearth_reference::expected(NAME);
    let tokens = [&expected.prompt[..], &expected.greedy[..expected.greedy.len() - 1]].concat();
    let mut sequences = [Sequence::new(runner, &tokens, &[])];
    while let done = sequences[0].logits.len()
        && done < tokens.len()
    {
        sequences[0].steps.push(expected.prompt.len().saturating_sub(done).clamp(1, runner.max_tokens()));
        step(runner, &mut sequences);
        after_step();
    }
    judge(NAME, &sequences[0].logits, &expected, TOLERANCE_OF_PASSES);
}

/// The least memory, in steps of 16 KiB, that a card must have for the forecast to be `enough`.
fn least_memory(enough: impl Fn(Forecast) -> bool) -> usize {
    let sizes = Vec::from_iter((64 * MIB..128 * MIB).step_by(16 << 10));
    sizes[sizes.partition_point(|&size| !enough(forecast(&machine(size, Some(128), GpuOptions::default()).0)))]
}

fn holds_all_layers(forecast: Forecast) -> bool {
    !forecast.cpu_layers
}

#[test]
#[ignore = "slow"]
fn first_layers_go_to_the_cpu_where_the_dense_weights_do_not_fit() {
    let (machine, _) = machine(least_memory(holds_all_layers) - (16 << 10), Some(128), GpuOptions::default());
    let mut runner = load(&machine);
    let status = runner.status();
    assert!(status.cpu_dense_bytes > 0 && !status.card.unwrap().residency.is_empty());
    answer(&mut runner, || ());
}

#[test]
#[ignore = "slow"]
fn a_prompt_of_several_passes_never_takes_more_than_the_budget() {
    let budget = least_memory(holds_all_layers).div_ceil(MIB);
    let (machine, device) = machine(1024 * MIB, Some(budget), GpuOptions::default());
    let (mut runner, used) = (load(&machine), || 1024 * MIB - device.memory().unwrap().free);
    let at_first = used();
    assert!(runner.max_tokens() < 2 * PAGE, "the budget is not tight: {}", runner.max_tokens());
    // The driver's share of the budget is 64 MiB, of which the emulator takes nothing.
    answer(&mut runner, || assert!(used() == at_first && at_first <= (budget - 64) * MIB));
    let pages = Vec::from_iter(std::iter::from_fn(|| runner.alloc(Kind::Page).ok()));
    assert!(matches!(runner.alloc(Kind::Page), Err(hearth_engine::Error::Full)) && used() == at_first);
    drop(pages);
    answer(&mut runner, || ());
}

#[test]
#[ignore = "slow"]
fn nothing_is_pinned_past_the_limit_or_of_a_file_that_is_larger_than_ram() {
    for (pin_mib, ram, allowed) in [(Some(1), usize::MAX, 1..=MIB), (None, MIB / 4, 0..=0)] {
        let machine = machine(1024 * MIB, None, GpuOptions { pin_mib, ..resident(40) }).0.with_ram(ram);
        let mut runner = load(&machine);
        answer(&mut runner, || ());
        let pinned = runner.status().card.unwrap().pinned_bytes;
        assert!(allowed.contains(&pinned), "{pinned}");
    }
}

#[test]
fn a_file_that_is_larger_than_ram_answers_rightly_on_the_cpu() {
    let mut runner = load(&cpu(2).0.with_ram(MIB / 4));
    assert!(runner.placed().ram_bytes == MIB / 4 && runner.placed().to_string().contains("do not fit"));
    answer(&mut runner, || ());
}

#[test]
fn a_table_that_is_read_by_row_needs_no_ram() {
    let model = hearth_reference::model("qwen4exp");
    let table = model.gguf.tensors()["per_layer_token_embd.weight"].data.len();
    let machine = cpu(1).0.with_ram(model.gguf.mappings()[0].len() - table);
    let forecast = Runner::forecast(&machine, &model.gguf, &model.graph, &OPTIONS).unwrap();
    assert_eq!((forecast.table_bytes, forecast.disk_bytes), (table, 0));
}

#[test]
#[ignore = "slow"]
fn a_card_notices_when_another_program_takes_memory_or_gives_it_back() {
    let (first, device) = machine(640 * MIB, None, resident(40));
    let runner = load(&first);
    let leave = |free: usize| device.alloc(device.memory().unwrap().free - free * MIB).unwrap();
    for (free, fit) in [(300, Fit::Right), (200, Fit::Tight)] {
        let _other = leave(free);
        assert_eq!(first.fit(), Some(fit));
    }
    drop((runner, first));
    // A context may account for 212 MiB of what is taken, so the budget starts at 228 MiB.
    let (device, options) =
        (machine(800 * MIB, None, resident(40)).1, MachineOptions { vram_mib: Some(800), ..<_>::default() });
    let (other, second) = (device.alloc(784 * MIB).unwrap(), Machine::with_device(&options, &device).unwrap());
    assert_eq!(second.fit(), Some(Fit::Right));
    drop(other);
    assert_eq!(second.fit(), Some(Fit::Loose));
}
