//! The system calls that have no safe wrapper. All of the project's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub fn close_on_exec(fd: RawFd, closes: bool) -> io::Result<()> {
    // SAFETY: it changes one flag, and fails on a number that is not open.
    checked(unsafe { libc::fcntl(fd, libc::F_SETFD, if closes { libc::FD_CLOEXEC } else { 0 }) }).map(drop)
}

/// Lets this command, and no other that starts meanwhile, have these descriptors.
pub fn inherit(command: &mut Command, fds: [RawFd; 2]) {
    // SAFETY: between fork and exec it only makes system calls.
    unsafe { command.pre_exec(move || fds.iter().try_for_each(|fd| close_on_exec(*fd, false))) };
}

/// Takes over a descriptor that [`inherit`] passed. Call it once for each, before any file is opened.
pub fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
    close_on_exec(fd, true)?;
    // SAFETY: it is open, and nothing else in this process knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Makes an inherited descriptor refer to `file` instead, at the offset that it had.
pub fn redirect(fd: RawFd, mut file: File) -> io::Result<()> {
    // SAFETY: it only asks for the offset.
    let offset = unsafe { libc::lseek(fd, 0, libc::SEEK_CUR) };
    file.seek(SeekFrom::Start(u64::try_from(offset).map_err(io::Error::other)?))?;
    // SAFETY: the number stays open throughout, and for the same file.
    checked(unsafe { libc::dup2(file.as_raw_fd(), fd) }).map(drop)
}

/// The kernel refuses this to a process with several threads, so the caller is then known to have one.
pub fn unshare() -> io::Result<SingleThreaded> {
    use UnshareFlags as Flags;
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe {
        thread::unshare_unsafe(Flags::NEWUSER | Flags::NEWNET | Flags::NEWNS | Flags::NEWPID | Flags::NEWIPC)
    }?;
    Ok(SingleThreaded(()))
}

pub struct SingleThreaded(());

impl SingleThreaded {
    /// Returns the child's id, or None in the child.
    pub fn fork(self) -> io::Result<Option<i32>> {
        // SAFETY: there is no other thread that could hold a lock.
        checked(unsafe { libc::fork() }).map(|pid| (pid != 0).then_some(pid))
    }
}

/// The login session's keyring, with its tickets and tokens, is in no namespace. This swaps it for an empty one.
pub fn leave_session_keyring() {
    // SAFETY: a null name asks for a new keyring. Where the call is missing or forbidden, it is for the agent too.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) };
}

/// The command starts with no capability and can gain none, even as root.
pub fn without_privileges(command: &mut Command) {
    let drop_all = || {
        for bit in 0..u64::BITS {
            match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
                // Past the last one that this kernel knows.
                Err(rustix::io::Errno::INVAL) if bit > 0 => break,
                other => other?,
            }
        }
        let none = CapabilitySet::empty();
        thread::set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
        Ok(thread::set_no_new_privs(true)?)
    };
    // SAFETY: between fork and exec it only makes system calls.
    unsafe { command.pre_exec(drop_all) };
}

/// With `recursively`, also all that is mounted below.
pub fn make_read_only(mount: BorrowedFd<'_>, recursively: bool) -> io::Result<()> {
    const READ_ONLY: u64 = 1;
    // A `mount_attr`: what to set, what to clear, the propagation and a user namespace.
    let attributes: [u64; 4] = [READ_ONLY, 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | if recursively { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: it reads the path and that many bytes of attributes.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &attributes,
            size_of_val(&attributes),
        )
    };
    checked(result as libc::c_int).map(drop)
}

/// Every other process in this PID namespace.
pub fn signal_all(signal: rustix::process::Signal) {
    if rustix::process::getpid().is_init() {
        // SAFETY: it touches no memory.
        unsafe { libc::kill(-1, signal.as_raw()) };
    }
}

fn interface(name: &str) -> libc::ifreq {
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
    room.zip(name.bytes()).for_each(|(place, byte)| *place = byte as libc::c_char);
    request
}

fn configure(socket: BorrowedFd<'_>, setting: libc::c_ulong, request: &libc::ifreq) -> io::Result<()> {
    // SAFETY: each setting that is used here reads one `ifreq`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), setting as _, request) }).map(drop)
}

/// In the network namespace that the socket belongs to.
pub fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut request = interface("lo");
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    configure(socket, libc::SIOCSIFFLAGS, &request)
}

/// Has the kernel run this classic BPF program on each packet for the socket. An instruction is its code, the two
/// jumps and its constant.
pub fn attach_filter(socket: BorrowedFd<'_>, program: &[(u16, u8, u8, u32)]) -> io::Result<()> {
    let mut filter: Vec<_> =
        program.iter().map(|&(code, jt, jf, k)| libc::sock_filter { code, jt, jf, k }).collect();
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (value, size) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: it copies that many instructions, which outlive the call.
    checked(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size)
    })
    .map(drop)
}

/// Gives loopback one more address, in the network namespace that the socket belongs to.
pub fn add_to_loopback(socket: BorrowedFd<'_>, address: Ipv4Addr) -> io::Result<()> {
    let mut request = interface(&format!("lo:{:x}", address.to_bits()));
    for (setting, value) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, Ipv4Addr::BROADCAST)] {
        // As a `sockaddr_in`: two bytes of port, then the address.
        let mut sa_data = [0; 14];
        sa_data[2..6].copy_from_slice(&value.octets().map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data };
        configure(socket, setting, &request)?;
    }
    Ok(())
}

/// Has glibc look up hosts and users only in the ways that are built into it since 2.34. A static binary would
/// otherwise load the modules in `/etc/nsswitch.conf`, which were made for another glibc and can crash it.
#[cfg(target_env = "gnu")]
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: it reads two strings, which outlive the call.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
