//! What can go wrong with a model. Each message names the file, and is complete without a chain of sources.

use std::io;
use std::path::{Path, PathBuf};

/// A result of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to find, read, describe or fetch a model.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message shows its fields")]
pub enum Error {
    /// The system refused to read or write a file.
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    /// A model or its folder is closed to this process, as home folders are to the service.
    #[error(
        "{path}: permission denied. The service has an account of its own, which cannot read home folders; \
         `hearth add FILE` puts a model where it can"
    )]
    Closed { path: PathBuf },
    /// A file's contents are damaged, or of a kind that Hearth does not read.
    #[error("{path}: {reason}")]
    BadFile { path: PathBuf, reason: String },
    /// See [`Gguf::intact`](crate::Gguf::intact).
    #[error("{path} was truncated or overwritten, or became unreadable, while it was loaded")]
    Changed { path: PathBuf },
    /// No file in the library has this name.
    #[error("there is no model {name:?}; `hearth ls` shows those there are, and `hearth pull` fetches more")]
    NotFound { name: String },
    /// See [`Library::with_downloads`](crate::Library::with_downloads).
    #[error("{path} was downloaded by another program; remove it there")]
    Foreign { path: PathBuf },
    /// A download or an import failed.
    #[error("{0}")]
    Pull(String),
    /// No plugin serves a file.
    #[error("no plugin serves the architecture {name:?} (known: {known}){refused}")]
    UnknownArchitecture { name: String, known: String, refused: String },
    /// A library was not loaded.
    #[error("the plugin {path} is refused: {reason}")]
    PluginRefused { path: PathBuf, reason: String },
    /// A plugin found fault with a file, panicked, or answered in terms that this version lacks.
    #[error("plugin {name}: {reason}")]
    Plugin { name: &'static str, reason: String },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { path: path.into(), cause }
    }

    /// For `map_err`, where a model is read.
    pub(crate) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => Error::Closed { path: path.into() },
            _ => Error::io(path)(cause),
        }
    }

    pub(crate) fn bad_file(path: &Path, reason: impl ToString) -> Error {
        Error::BadFile { path: path.into(), reason: reason.to_string() }
    }
}
