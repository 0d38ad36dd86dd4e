//! The crate's tests, as one executable.

mod drafts;
mod gguf;
mod hub;
mod import;
mod library;
mod plugins;
mod pull;
mod wheel;

/// Checks that `result` failed, with `cause` in its message.
#[track_caller]
fn assert_refused<T>(result: hearth_models::Result<T>, cause: &str) {
    let Err(error) = result else { panic!("expected an error with {cause:?}") };
    assert!(error.to_string().contains(cause), "expected {cause:?} in: {error}");
}
