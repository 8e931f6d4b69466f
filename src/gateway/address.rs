//! Tells the public internet from the user's own machine and networks.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// Private and special address ranges. The documentation ranges are left out: nothing private lives
/// there, and transparent proxies answer for public names from them.
const NOT_PUBLIC: [&str; 14] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    // Carrier NAT, Tailscale, and Alibaba's metadata service.
    "100.64.0.0/10",
    "127.0.0.0/8",
    // Azure's host services.
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    // Multicast, reserved and broadcast.
    "224.0.0.0/3",
    // Teredo and other protocol assignments.
    "2001::/23",
    "3fff::/20",
];

/// Whether an address is on the public internet.
pub fn is_public(address: IpAddr) -> bool {
    static RANGES: LazyLock<[IpNet; 14]> =
        LazyLock::new(|| NOT_PUBLIC.map(|range| range.parse().expect("valid")));
    let is_embedded_public = |high: u16, low: u16| {
        is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
    };
    if let IpAddr::V6(address) = address {
        match address.segments() {
            // Mapped, NAT64 and 6to4 addresses stand for an IPv4 one.
            [0, 0, 0, 0, 0, 0xffff, high, low]
            | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x2002, high, low, ..] => {
                return is_embedded_public(high, low);
            }
            [0x2000..=0x3fff, ..] => {}
            _ => return false,
        }
    }
    !RANGES.iter().any(|range| range.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_private_address_is_public() {
        let addresses = "0.0.0.0 127.0.0.1 127.255.0.9 10.1.2.3 172.31.0.1 192.168.1.1 169.254.169.254 100.100.100.200 \
            168.63.129.16 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe \
            64:ff9b:1::1 2002:c0a8:101:: 2001::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in addresses.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn the_neighbours_of_private_ranges_are_public() {
        for address in "9.255.255.255 11.0.0.0 172.32.0.0 100.128.0.0 2606:4700::1 ::ffff:11.0.0.1 64:ff9b::b00:1".split(' ') {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
