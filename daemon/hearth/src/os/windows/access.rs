//! Access lists, written in SDDL: SY is the system, BA the administrators, LS the service's account and IU whoever is
//! logged in at this PC.

use std::ffi::{OsStr, c_void};
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{ERROR_SUCCESS, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW, GetNamedSecurityInfoW, SDDL_REVISION_1, SE_FILE_OBJECT,
};
use windows_sys::Win32::Security::{
    DACL_SECURITY_INFORMATION, EqualSid, GetSecurityDescriptorControl, GetTokenInformation, IsWellKnownSid,
    OWNER_SECURITY_INFORMATION, PSID, SE_DACL_PROTECTED, SECURITY_ATTRIBUTES, SetFileSecurityW, TokenUser,
    WinBuiltinAdministratorsSid, WinLocalSystemSid,
};
use windows_sys::Win32::Storage::FileSystem::CreateDirectoryW;

const OWNER_AND_LIST: u32 = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;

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

    /// Makes a folder that has this owner and list from its first moment. Fails if it exists.
    pub fn create(&self, folder: &Path) -> io::Result<()> {
        // SAFETY: the path ends in a zero, and the descriptor is one that Windows made.
        check(unsafe { CreateDirectoryW(wide(folder.as_ref()).as_ptr(), &self.attributes()) })
    }

    /// Gives a folder this owner and list.
    pub fn apply(&self, folder: &Path) -> io::Result<()> {
        // SAFETY: the path ends in a zero, and the descriptor is one that Windows made.
        check(unsafe { SetFileSecurityW(wide(folder.as_ref()).as_ptr(), OWNER_AND_LIST, self.0) })
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        // SAFETY: it came from `LocalAlloc`, and nothing else frees it.
        unsafe { LocalFree(self.0) };
    }
}

/// Who decides over a file or folder.
pub enum Custody {
    /// Its owner is neither the system, nor the administrators, nor this process's account.
    Foreign,
    /// It is one of those, and the folder above has a say in its access list.
    Inherited,
    /// It is one of those, and has an access list of its own.
    Protected,
}

impl Custody {
    pub fn of(path: &Path) -> io::Result<Custody> {
        let (path, mut access) = (wide(path.as_ref()), Access(null_mut()));
        let (mut owner, mut control, mut revision) = (null_mut(), 0, 0);
        // SAFETY: the path ends in a zero. The owner lies in the descriptor, which `access` holds to the end.
        unsafe {
            let (group, list, audit) = (null_mut(), null_mut(), null_mut());
            let code = GetNamedSecurityInfoW(
                path.as_ptr(),
                SE_FILE_OBJECT,
                OWNER_AND_LIST,
                &mut owner,
                group,
                list,
                audit,
                &mut access.0,
            );
            if code != ERROR_SUCCESS {
                return Err(io::Error::from_raw_os_error(code as i32));
            }
            let trusted = [WinLocalSystemSid, WinBuiltinAdministratorsSid];
            if owner.is_null() || !(trusted.iter().any(|&it| IsWellKnownSid(owner, it) != 0) || is_own(owner)?) {
                return Ok(Custody::Foreign);
            }
            check(GetSecurityDescriptorControl(access.0, &mut control, &mut revision))?;
        }
        Ok(if control & SE_DACL_PROTECTED == 0 { Custody::Inherited } else { Custody::Protected })
    }
}

/// Whether this process runs as that account.
///
/// # Safety
/// `account` must be valid.
unsafe fn is_own(account: PSID) -> io::Result<bool> {
    /// What `GetCurrentProcessToken` gives, which is a macro.
    const OWN_TOKEN: isize = -4;
    // A `TOKEN_USER` starts with a pointer to the account, of at most 68 bytes, which follows it.
    let (mut user, mut size) = ([null_mut::<c_void>(); 16], 0);
    let room = size_of_val(&user) as u32;
    // SAFETY: the call is told the buffer's size.
    unsafe {
        check(GetTokenInformation(OWN_TOKEN as _, TokenUser, user.as_mut_ptr().cast(), room, &mut size))?;
        Ok(EqualSid(user[0], account) != 0)
    }
}

fn wide(text: &OsStr) -> Vec<u16> {
    text.encode_wide().chain([0]).collect()
}

fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
