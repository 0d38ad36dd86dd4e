//!
//! `cargo run --release -p hearth-gpu --example kernels [SECTION..]`

mod attention;
mod products;
mod recurrent;

use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, io};

use hearth_gpu::check::halves;
use hearth_gpu::{Buffer, Capabilities, Device, Error, Options, Result, Stream};
use hearth_quant::random;

type Section = fn(&Device) -> Result<()>;

#[rustfmt::skip]
const SECTIONS: &[(&str, Section)] = &[
    ("check", check),
    ("check-ampere", |device| check(&device.limited_to(Capabilities::AMPERE))),
    ("check-turing", |device| check(&device.limited_to(Capabilities::TURING))),
    ("attention-read", attention::read),
    ("attention-write", attention::write),
    ("dense", products::dense),
    ("experts", products::experts),
    ("recurrent", recurrent::run),
];

fn main() -> io::Result<ExitCode> {
    let wanted: Vec<String> = env::args().skip(1).collect();
    let chosen = SECTIONS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name));
    let passed = match chosen.collect::<Vec<_>>()[..] {
        [] => {
            return Err(io::Error::other(format!(
                "the sections are {:?}",
                Vec::from_iter(SECTIONS.iter().map(|s| s.0))
            )));
        }
        [(name, section)] => run(name, *section).inspect_err(|error| println!("{name} FAILED: {error}")).is_ok(),
        // A process each, since a faulty kernel takes its process's context with it.
        ref several => {
            let run = |name| Ok(Command::new(env::current_exe()?).arg(name).status()?.success());
            !several.iter().map(|(name, _)| run(name)).collect::<io::Result<Vec<_>>>()?.contains(&false)
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(name: &str, section: Section) -> Result<()> {
    let start = Instant::now();
    let options = Options { cache_dir: env::current_exe().unwrap_or_default().with_file_name("cache"), nvrtc: None };
    let device = Device::open(&options)?.ok_or(Error::Driver("there is no card".into()))?;
    println!("== {name} on {}, {} SMs", device.info().name, device.info().sms);
    section(&device)?;
    println!("({:.1?})", start.elapsed());
    Ok(())
}

fn check(device: &Device) -> Result<()> {
    let (passed, failed): (Vec<_>, Vec<_>) = hearth_gpu::check(device).into_iter().partition(|check| check.passed());
    failed.iter().take(12).for_each(|check| println!("{check}"));
    let least = passed.iter().map(|check| check.cosine).fold(1.0, f64::min);
    println!("{} passed, with cosines from {least:.7}", passed.len());
    if failed.is_empty() { Ok(()) } else { Err(Error::Driver(format!("{} checks failed", failed.len()))) }
}

/// Microseconds for one call of `work`: the median of five replays of a graph of `calls` calls. `work` gets the call's
/// number, to take turns among inputs that would otherwise stay in the cache.
fn time(stream: &Stream, calls: usize, work: impl Fn(usize) -> Result<()>) -> Result<f64> {
    let graph = stream.capture(|| (0..calls).try_for_each(work))?;
    let events = (0..6).map(|_| stream.device().timed_event()).collect::<Result<Vec<_>>>()?;
    for event in &events {
        stream.replay(&graph)?;
        stream.record(event)?;
    }
    let mut times = events.windows(2).map(|pair| pair[1].since(&pair[0])).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[2].as_secs_f64() * 1e6 / calls as f64)
}

/// Random halves: a card runs faster on zeros than on real values.
fn noise(device: &Device, bytes: usize) -> Result<Buffer> {
    repeated(device, &halves(&mut random::values(1 << 20, bytes as u64)), bytes)
}

/// `bytes` bytes of `values`, over and over.
fn repeated<T: bytemuck::NoUninit>(device: &Device, values: &[T], bytes: usize) -> Result<Buffer> {
    let (stream, buffer, piece) = (device.stream()?, device.alloc(bytes)?, device.buffer_of(values)?);
    for at in (0..bytes).step_by(piece.bytes()) {
        stream.copy(buffer.address() + at as u64, piece.address(), piece.bytes().min(bytes - at))?;
    }
    stream.sync().map(|()| buffer)
}
