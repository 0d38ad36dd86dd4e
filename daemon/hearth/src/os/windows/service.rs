//! `hearth service`: the daemon under Windows' service manager, and what its installer cannot declare.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, process, thread};

use anyhow::{Context, Result};
use tokio::sync::Notify;
use windows_service::service::{
    ServiceAccess, ServiceAction, ServiceActionType, ServiceControl, ServiceControlAccept, ServiceExitCode,
    ServiceFailureActions, ServiceFailureResetPeriod, ServiceState, ServiceStatus, ServiceType,
};
use windows_service::service_control_handler::{self, ServiceControlHandlerResult, ServiceStatusHandle};
use windows_service::service_manager::{ServiceManager, ServiceManagerAccess};
use windows_service::{define_windows_service, service_dispatcher};
use windows_sys::Win32::System::Console::{STD_ERROR_HANDLE, SetStdHandle};

use super::home;
use crate::config::{Source, folders};
use crate::os::Notice;

const NAME: &str = "Hearth";
const MAX_LOG_BYTES: u64 = 16 << 20;

pub static STOP: Notify = Notify::const_new();
pub static RELOAD: Notify = Notify::const_new();
static SOURCE: OnceLock<Source> = OnceLock::new();
static STATUS: OnceLock<ServiceStatusHandle> = OnceLock::new();

/// What to do.
#[derive(clap::Subcommand)]
pub enum Service {
    /// For the service manager: run the daemon
    Run,
    /// For the installer: make the service's folders, and have it restarted after a failure
    Prepare,
}

impl Service {
    /// Gives what to tell the user.
    pub fn run(self, mut source: Source) -> Result<&'static str> {
        match self {
            Service::Run => {
                source.path = folders::system_config();
                SOURCE.get_or_init(|| source);
                let dispatched = service_dispatcher::start(NAME, entry);
                dispatched.context("only the service manager can run this; use `hearth serve`")?;
            }
            Service::Prepare => prepare()?,
        }
        Ok("")
    }
}

pub fn is_service() -> bool {
    SOURCE.get().is_some()
}

pub fn tell(notice: Notice) {
    match notice {
        Notice::Ready => set_state(ServiceState::Running),
        Notice::Stopping => set_state(ServiceState::StopPending),
        Notice::Reloading | Notice::Alive => {}
    }
}

fn set_state(state: ServiceState) {
    let controls = ServiceControlAccept::STOP | ServiceControlAccept::PRESHUTDOWN | ServiceControlAccept::PARAM_CHANGE;
    let status = ServiceStatus {
        service_type: ServiceType::OWN_PROCESS,
        current_state: state,
        controls_accepted: if state == ServiceState::Running { controls } else { ServiceControlAccept::empty() },
        exit_code: ServiceExitCode::NO_ERROR,
        checkpoint: 0,
        wait_hint: Duration::from_secs(if state == ServiceState::StopPending { 90 } else { 0 }),
        process_id: None,
    };
    if let Some(Err(error)) = STATUS.get().map(|handle| handle.set_service_status(status)) {
        log::warn!("cannot notify the service manager: {error}");
    }
}

define_windows_service!(entry, main);

fn main(_arguments: Vec<OsString>) {
    if let Err(error) = serve() {
        eprintln!("hearth: {}", crate::terminal::lines(&format!("{error:#}")));
        // Ending without a report is what the service manager takes for a failure.
        process::exit(1);
    }
    set_state(ServiceState::Stopped);
}

fn serve() -> Result<()> {
    home::check()?;
    log_to_file()?;
    let handle = service_control_handler::register(NAME, |control| {
        match control {
            ServiceControl::Stop | ServiceControl::Preshutdown => STOP.notify_one(),
            ServiceControl::ParamChange => RELOAD.notify_one(),
            ServiceControl::Interrogate => {}
            _ => return ServiceControlHandlerResult::NotImplemented,
        }
        ServiceControlHandlerResult::NoError
    })?;
    STATUS.get_or_init(|| handle);
    crate::serve::serve(SOURCE.wait().clone(), false)
}

/// Makes a file the standard error. When it has grown large, it replaces the one before and a new one begins.
fn log_to_file() -> io::Result<()> {
    let path = home::log_file();
    let open = |path: &Path| {
        let file = File::options().create(true).append(true).open(path)?;
        // SAFETY: the thread below keeps the file open until it has been replaced twice.
        unsafe { SetStdHandle(STD_ERROR_HANDLE, file.as_raw_handle()) };
        io::Result::Ok(file)
    };
    let mut files = vec![open(&path)?];
    thread::spawn(move || {
        loop {
            if path.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
                files.drain(..files.len() - 1);
                files.extend(fs::rename(&path, path.with_extension("old.log")).and_then(|()| open(&path)));
            }
            thread::sleep(Duration::from_secs(60));
        }
    });
    Ok(())
}

fn prepare() -> Result<()> {
    home::prepare()?;
    let manager = ServiceManager::local_computer(None::<&str>, ServiceManagerAccess::CONNECT)?;
    let restart = |wait| ServiceAction { action_type: ServiceActionType::Restart, delay: Duration::from_secs(wait) };
    let service = manager.open_service(NAME, ServiceAccess::CHANGE_CONFIG | ServiceAccess::START)?;
    // The last action is repeated for all further failures.
    Ok(service.update_failure_actions(ServiceFailureActions {
        reset_period: ServiceFailureResetPeriod::After(Duration::from_secs(600)),
        reboot_msg: None,
        command: None,
        actions: Some([1, 5, 30].map(restart).into()),
    })?)
}
