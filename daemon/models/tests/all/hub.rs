//! A stand-in for Hugging Face on a loopback port, with one repository, `owner/repo`.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use hearth_models::{Hub, Memory, Model, Plugins, Progress, Pull, Result};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Files in a page of the list.
const PAGE: usize = 2;

#[derive(Default)]
pub struct State {
    /// Each file's entry in the list, and the bytes that are served for it.
    pub files: Vec<(Value, Vec<u8>)>,
    /// Hang up after this many bytes of a file.
    pub cut: Option<usize>,
    /// Answer 403 to this and all later requests for files.
    pub refuse_from: Option<usize>,
    pub ignore_ranges: bool,
    pub token: Option<&'static str>,
    /// The file and the start of each download.
    pub downloads: Vec<(String, usize)>,
}

pub struct Mock {
    pub hub: Hub,
    pub memory: Memory,
    pub folder: TempDir,
    pub notes: Vec<String>,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn new() -> Mock {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let hub = Hub { endpoint: format!("http://{}/", listener.local_addr().unwrap()), token: None };
        let shared = state.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(stream, &shared)));
        Mock { hub, memory: Memory { ram: 32 << 30, vram: 0 }, folder: TempDir::new().unwrap(), notes: vec![], state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Offers the contents of `source` under `path`: as a large file, unless it is a setting.
    pub fn offer(&self, path: &str, source: &Path) {
        let bytes = std::fs::read(source).unwrap();
        let hex = |kind, data| digest(kind, data).as_ref().iter().map(|b| format!("{b:02x}")).collect::<String>();
        let blob = [format!("blob {}\0", bytes.len()).as_bytes(), &bytes].concat();
        let mut entry = json!({"type": "file", "path": path, "size": bytes.len()});
        if path.ends_with(".json") {
            entry["oid"] = hex(&SHA1_FOR_LEGACY_USE_ONLY, &blob).into();
        } else {
            entry["lfs"] = json!({"oid": hex(&SHA256, &bytes)});
        }
        self.state().files.retain(|(other, _)| other["path"] != path);
        self.state().files.push((entry, bytes));
    }

    pub fn pull(&mut self, wanted: &str) -> Result<Model> {
        let plugins = &Plugins::load(&[]);
        let options = Pull { hub: self.hub.clone(), folder: self.folder.path(), plugins, memory: self.memory };
        hearth_models::pull(wanted, &options, &mut |progress| match progress {
            Progress::Note(note) => self.notes.push(note.into()),
            Progress::Verify { done, total, .. }
            | Progress::Download { done, total, .. }
            | Progress::Import { done, total, .. } => assert!(done <= total),
        })
    }

    /// What the repository's folder holds, beside its lock.
    pub fn stored(&self) -> Vec<String> {
        let entries = self.folder.path().join("owner/repo").read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| name != ".lock");
        names.sort();
        names
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let lines: Vec<_> = BufReader::new(&stream).lines().map_while(|line| line.ok().filter(|l| !l.is_empty())).collect();
    let (mut state, target) = (state.lock().unwrap(), lines[0].split(' ').nth(1).unwrap());
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let mut send = |status: u16, header: &str, body: &[u8], cut: Option<usize>| {
        let head =
            format!("HTTP/1.1 {status} X\r\n{header}connection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        let _ = stream.write_all(&[head.as_bytes(), &body[..body.len().min(cut.unwrap_or(usize::MAX))]].concat());
    };
    if header("authorization: Bearer ") != state.token {
        send(401, "", b"", None);
    } else if let Some(query) = target.strip_prefix("/api/models/owner/repo/tree/main?recursive=true") {
        let from = query.strip_prefix("&cursor=").map_or(0, |cursor| cursor.parse().unwrap());
        let page: Value = state.files.iter().skip(from).take(PAGE).map(|(entry, _)| entry.clone()).collect();
        let link = format!("link: </tree/main?recursive=true&cursor={}>; rel=\"next\"\r\n", from + PAGE);
        send(200, if from + PAGE < state.files.len() { &link } else { "" }, page.to_string().as_bytes(), None);
    } else if let Some(path) = target.strip_prefix("/owner/repo/resolve/main/") {
        send(302, &format!("location: /store/{path}\r\n"), b"", None);
    } else if let Some(path) = target.strip_prefix("/store/") {
        if state.refuse_from.is_some_and(|from| state.downloads.len() >= from) {
            return send(403, "", b"", None);
        }
        let range = header("range: bytes=").filter(|_| !state.ignore_ranges);
        let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        state.downloads.push((path.into(), start));
        let (_, bytes) = state.files.iter().find(|(entry, _)| entry["path"] == path).unwrap();
        send(if range.is_some() { 206 } else { 200 }, "", &bytes[start..], state.cut);
    } else {
        send(404, "", b"", None);
    }
}
