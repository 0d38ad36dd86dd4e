//! The device's interface, and the faults that the emulator is there to find.

use std::sync::atomic::{AtomicU32, Ordering};

use hearth_gpu::{Device, Emulation, Error, Kernel, Launch, Options, Result, Source};

use crate::emulated;

fn compile(device: &Device, body: &str) -> Result<Kernel> {
    let text = format!("KERNEL(64) probe(u32* data, int which) {{ u32 i = threadIdx.x;\n{body} }}");
    Ok(device.compile(&[Source::new("probe", text)])?.remove(0))
}

/// Runs one block of 64 threads over the numbers below 64.
fn run(body: &str, which: i32) -> Result<Vec<u32>> {
    let device = emulated();
    let (stream, data) = (device.stream()?, device.buffer_of(&Vec::from_iter(0..64u32))?);
    stream.launch(&compile(&device, body)?, Launch::new([1; 3], 64).shared(256).dependent(), &[&data, &which])?;
    stream.read_vec(data.address(), 64)
}

#[test]
fn faults_are_errors_that_name_their_cause() {
    let faults = [
        ("data[i + 1] = 0;", "out of bounds"),
        ("dynamic_shared<u32>()[i + 1] = 0;", "out of bounds"),
        ("u32 few[4] = {}; data[i] = few[i];", "index out of bounds at probe:4"),
        ("uint4 v = *(uint4*)(data + 1); data[i] = v.x + v.y;", "misaligned access at probe:5"),
        ("if (i % 2) __syncthreads(); else shuffle(i, 0);", "deadlock"),
        ("if (i % 2) ballot(true); else shuffle(i, 0);", "diverges"),
        ("u32 m[4]; ldmatrix(m, data);", "shared memory in ldmatrix"),
        ("", "never calls dependent_wait"),
    ];
    let body = faults.iter().enumerate().map(|(which, (code, _))| format!("if (which == {which}) {{ {code} }}\n"));
    let body: String = body.collect();
    for (which, (_, cause)) in faults.iter().enumerate() {
        let error = run(&body, which as i32).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn missing_waits_give_wrong_values() {
    let body = "dependent_wait();
        __shared__ __align__(16) u32 tile[64];
        if (i < 16) copy_async(tile + 4 * i, data + 4 * i);
        copy_commit();
        if (which != 1) copy_wait();
        if (which != 2) __syncthreads();
        data[i] = tile[63 - i];";
    let reversed = Vec::from_iter((0..64).rev());
    assert_eq!(run(body, 0).unwrap(), reversed);
    assert_ne!(run(body, 1).unwrap(), reversed);
    assert_ne!(run(body, 2).unwrap(), reversed);
}

#[test]
fn a_dependent_launch_in_a_graph_starts_early() -> Result<()> {
    let device = emulated();
    let kernel = compile(&device, "u32 early = data[i]; dependent_wait(); data[i] = (which ? early : data[i]) + 1;")?;
    for (reads_early, sum) in [(0, 6), (1, 4)] {
        let (stream, data) = (device.stream()?, device.buffer_of(&[0u32; 64])?);
        let launch = || stream.launch(&kernel, Launch::new([1; 3], 64).dependent(), &[&data, &reads_early]);
        let graph = stream.capture(|| (0..3).try_for_each(|_| launch()))?;
        stream.replay(&graph)?;
        stream.replay(&graph)?;
        assert_eq!(stream.read_vec::<u32>(data.address(), 64)?, [sum; 64]);
    }
    Ok(())
}

#[test]
fn a_kernel_waits_for_the_host_and_a_stream_for_the_kernel() -> Result<()> {
    let device = emulated();
    let kernel = compile(&device, "while (!load_volatile(data)) {} data[1] = warp_sum(i) + which;")?;
    let (first, second, event, mapped) = (device.stream()?, device.stream()?, device.event()?, device.alloc_host(8)?);
    first.launch(&kernel, Launch::new([1; 3], 32), &[&mapped.address(), &4])?;
    first.record(&event)?;
    second.wait_for(&event)?;
    assert!(!event.is_done()? && !second.is_done()?);
    // SAFETY: the buffer is aligned and alive, and the kernel only reads this word.
    unsafe { AtomicU32::from_ptr(mapped.host().cast()) }.store(1, Ordering::Release);
    assert_eq!(second.read_vec::<u32>(mapped.address(), 2)?, [1, 500]);

    first.launch(&kernel, Launch::new([1; 3], 32), &[&mapped.address(), &4usize])?;
    assert!(first.sync().unwrap_err().to_string().contains("wrong size of argument 2"));
    Ok(())
}

#[test]
fn memory_is_finite_poisoned_and_freed() -> Result<()> {
    let device = Device::emulated(Emulation { memory: 1000, ..Emulation::default() }, &crate::options());
    let (stream, buffer) = (device.stream()?, device.alloc(600)?);
    assert!(stream.read_vec::<f32>(buffer.address(), 150)?.iter().all(|x| x.is_nan()));
    assert!(stream.fill(buffer.address(), 0, 601).is_err());
    assert!(matches!(device.alloc(600), Err(Error::OutOfMemory)));
    drop(buffer);
    assert_eq!(device.memory()?.free, 1000);
    Ok(())
}

#[test]
fn the_cache_is_reused_and_survives_damage() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { cache_dir: folder.path().into(), nvrtc: None };
    let compile_anew = || {
        compile(&Device::emulated(Emulation::default(), &options), "").unwrap();
        let entries = Vec::from_iter(folder.path().join("kernels").read_dir().unwrap().flatten());
        assert_eq!(entries.len(), 1);
        (entries[0].path(), entries[0].metadata().unwrap().modified().unwrap())
    };
    let (entry, written) = compile_anew();
    assert_eq!(compile_anew().1, written);
    std::fs::write(entry, "cut short").unwrap();
    compile_anew();
    assert!(compile(&emulated(), "oops;").unwrap_err().to_string().contains("probe:2"));
}
