//! Addresses that the host keeps for itself.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use nix::libc;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

/// Puts an address on `lo`, if it is not there. Its scope is the host, so the kernel never picks it as a source
/// for packets to others.
pub fn add_to_loopback(address: Ipv4Addr) -> io::Result<()> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_REPLACE) as u16;
    // As rtnetlink(7) lays them out: nlmsghdr, ifaddrmsg and one rtattr.
    let request: [&[u8]; 9] = [
        &32_u32.to_ne_bytes(),
        &libc::RTM_NEWADDR.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &[libc::AF_INET as u8, 32, 0, libc::RT_SCOPE_HOST],
        &if_nametoindex("lo")?.to_ne_bytes(),
        &8_u16.to_ne_bytes(),
        &libc::IFA_LOCAL.to_ne_bytes(),
        &address.octets(),
    ];
    let kernel = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
    send(kernel.as_raw_fd(), &request.concat(), MsgFlags::empty())?;
    // The kernel has answered by now, with a header and a negated error number.
    let mut answer = [0; 20];
    recv(kernel.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
    }
}
