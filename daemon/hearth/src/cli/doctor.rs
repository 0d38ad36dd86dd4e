//! `hearth doctor`: what this PC has, and whether Hearth computes correctly on it.

use anyhow::{Result, ensure};
use hearth_engine::{Check, Hardware};
use serde_json::{Value, json};

use super::output::{self, Output, bytes, list, text};
use crate::config::Config;

pub fn doctor(config: &Config, out: Output) -> Result<()> {
    crate::logging::start(config.log_level);
    let mut report = Report { out, sections: json!({}), faults: Vec::new() };
    report.add("version", json!(env!("CARGO_PKG_VERSION")), text, [])?;
    let hardware = Hardware::probe(&config.engine());
    report.add("cpu", json!(hardware.cpu), text, [])?;
    report.add("ram", json!(hardware.memory.ram), bytes, [])?;
    let gpu = hardware.gpu();
    let (all, free) = (hardware.memory.vram, hardware.memory.vram.min(hardware.vram_free as u64));
    let card = gpu.iter().flatten().next().map(|name| json!({"name": name, "bytes": all, "free_bytes": free}));
    let describe = |card: &Value| match card {
        Value::Null if config.vram_mib == Some(0) => "not used, as `vram_mib` is 0".into(),
        Value::Null => "none that can be used, so models run on the CPU".into(),
        _ => format!("{}, {}, {} free", text(&card["name"]), bytes(&card["bytes"]), bytes(&card["free_bytes"])),
    };
    report.add("gpu", json!(card), describe, gpu.err())?;

    let plugins = config.plugins();
    let loaded = plugins.loaded.iter().map(|plugin| {
        let file = plugin.path.as_ref().map(|path| path.to_string_lossy());
        json!({"name": plugin.name(), "serves": plugin.architectures(), "file": file})
    });
    let describe = |plugin: &Value| format!("{} ({})", text(&plugin["name"]), text(&plugin["serves"]));
    let faults = plugins.refused.iter().map(ToString::to_string);
    report.add("plugins", loaded.collect(), |all| Vec::from_iter(list(all).map(describe)).join(", "), faults)?;

    report.checks("cpu_kernels", hardware.check_cpu())?;
    if card.is_some() {
        report.checks("gpu_kernels", hardware.check_gpu())?;
    }
    let Report { mut sections, faults, .. } = report;
    sections["faults"] = json!(faults);
    if out.json {
        out.show(&sections, text)?;
    }
    ensure!(faults.is_empty(), "faults found: {}", faults.len());
    Ok(())
}

/// People get each line as soon as it is known, since compiling the GPU's kernels takes a while.
struct Report {
    out: Output,
    sections: Value,
    faults: Vec<String>,
}

impl Report {
    fn add(
        &mut self,
        key: &str,
        value: Value,
        plain: impl Fn(&Value) -> String,
        faults: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let mut lines = format!("{:13}{}\n", key.replace('_', " "), plain(&value));
        for fault in faults {
            lines += &format!("  FAULT      {fault}\n");
            self.faults.push(fault);
        }
        self.sections[key] = value;
        Ok(if self.out.json { Ok(()) } else { output::print(&lines) }?)
    }

    fn checks(&mut self, key: &str, checks: Vec<Check>) -> Result<()> {
        let (passed, failed): (Vec<_>, Vec<_>) = checks.iter().partition(|check| check.passed());
        let lowest = passed.iter().map(|check| check.cosine).fold(1.0, f64::min);
        let summary =
            format!("{} of {} match the reference, with cosines from {lowest:.6}", passed.len(), checks.len());
        let each = checks.iter().map(|check| json!({"name": check.name, "cosine": check.cosine, "fault": check.fault}));
        self.add(key, each.collect(), |_| summary.clone(), failed.iter().map(ToString::to_string))
    }
}
