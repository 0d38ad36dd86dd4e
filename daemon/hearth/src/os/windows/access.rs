//! Access lists, written in SDDL: SY is the system, BA the administrators, LS the service's account and IU whoever is
//! logged in at this PC.

use std::ffi::{OsStr, c_void};
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::LocalFree;
use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    DACL_SECURITY_INFORMATION, OWNER_SECURITY_INFORMATION, SECURITY_ATTRIBUTES, SetFileSecurityW,
};

/// A security descriptor.
pub struct Access(*mut c_void);

impl Access {
    pub fn parse(sddl: &str) -> io::Result<Access> {
        let (text, mut parsed) = (wide(sddl.as_ref()), null_mut());
        // SAFETY: the text ends in a zero, and the size need not be asked for.
        check(unsafe {
            ConvertStringSecurityDescriptorToSecurityDescriptorW(
                text.as_ptr(),
                SDDL_REVISION_1,
                &mut parsed,
                null_mut(),
            )
        })?;
        Ok(Access(parsed))
    }

    /// Valid while `self` is.
    pub fn attributes(&self) -> SECURITY_ATTRIBUTES {
        let size = size_of::<SECURITY_ATTRIBUTES>() as u32;
        SECURITY_ATTRIBUTES { nLength: size, lpSecurityDescriptor: self.0, bInheritHandle: 0 }
    }

    /// Gives a folder this owner and list.
    pub fn apply(&self, folder: &Path) -> io::Result<()> {
        let parts = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;
        // SAFETY: the path ends in a zero, and the descriptor is one that Windows made.
        check(unsafe { SetFileSecurityW(wide(folder.as_ref()).as_ptr(), parts, self.0) })
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        // SAFETY: it came from `LocalAlloc`, and nothing else frees it.
        unsafe { LocalFree(self.0) };
    }
}

fn wide(text: &OsStr) -> Vec<u16> {
    text.encode_wide().chain([0]).collect()
}

fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
