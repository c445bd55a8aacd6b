//! From a destination to the addresses that may be dialled for it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::dns::{ChosenBy, Dns};
use super::guard::{Class, address_of, classify, unwrapped};
use crate::base::refusal::{Reason, Refusal, Remedy};
use crate::base::target::{Host, Target};
use crate::config::file::{HostPort, Upstream};

/// Proof that these addresses passed the guard. Nothing else can be dialled.
#[derive(Clone)]
pub struct Addresses {
    pub(super) target: Target,
    /// Empty where the operator lets a corporate proxy resolve the name.
    pub(super) addresses: Vec<SocketAddr>,
    /// Whether `connect_to` names them, so that they need no rule to open them.
    by_operator: bool,
}

impl Addresses {
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// An address that `connect_to` names may be a relay to a public host, so it does not count.
    pub fn are_internal(&self) -> bool {
        let is_internal = |address: &SocketAddr| classify(address.ip()) == Class::Internal;
        !self.by_operator && !self.addresses.is_empty() && self.addresses.iter().all(is_internal)
    }

    /// For a connection that is still open when the rules change. `opens` is the say of the rule that matches now.
    pub fn check_again(&self, opens: impl Fn(IpAddr) -> bool) -> Result<(), Refusal> {
        let is_closed = |ip| matches!(classify(ip), Class::Internal) && !opens(ip);
        if self.by_operator || !self.addresses.iter().any(|address| is_closed(unwrapped(address.ip()))) {
            return Ok(());
        }
        let name = self.target.authority();
        Err(Reason::InternalAddress
            .because(format!("{name} is an internal address, and no rule opens it any more.")))
    }
}

pub struct Router {
    pub(super) config: Upstream,
    /// Tollgate's own listeners.
    pub(super) listeners: Vec<SocketAddr>,
    dns: Dns,
}

impl Router {
    pub fn new(config: Upstream, listeners: Vec<SocketAddr>) -> Self {
        Self { config, listeners, dns: Dns::default() }
    }

    /// The guard's check as far as it needs no DNS or socket. `opens` says whether the rule opens an internal address.
    pub fn check_offline(&self, target: &Target, opens: impl Fn(IpAddr) -> bool) -> Result<(), Refusal> {
        let (host, port, by_operator) = self.redirected(target);
        let Some(ip) = address_of(host) else { return Ok(()) };
        self.check(target, SocketAddr::new(ip, port), by_operator || opens(unwrapped(ip)), |_| false)
    }

    /// Resolves once and keeps the addresses that pass.
    pub async fn vet(&self, target: &Target, opens: impl Fn(IpAddr) -> bool) -> Result<Addresses, Refusal> {
        self.vet_as(ChosenBy::Agent, target, opens).await
    }

    /// For a URL from the config, which may be internal.
    pub(super) async fn vet_own(&self, target: &Target) -> Result<Addresses, Refusal> {
        self.vet_as(ChosenBy::Operator, target, |_| true).await
    }

    async fn vet_as(
        &self,
        chosen_by: ChosenBy,
        target: &Target,
        opens: impl Fn(IpAddr) -> bool,
    ) -> Result<Addresses, Refusal> {
        let (host, port, by_operator) = self.redirected(target);
        let chosen_by = if by_operator { ChosenBy::Operator } else { chosen_by };
        let by_name = self.config.proxy_by_name && self.goes_through_proxy(target) && !by_operator;
        if by_name && address_of(host).is_none() {
            return Ok(Addresses { target: target.clone(), addresses: Vec::new(), by_operator });
        }
        let (mut addresses, mut refusal) = (Vec::new(), None);
        for ip in self.resolve(host, chosen_by).await? {
            let address = SocketAddr::new(ip, port);
            match self.check(target, address, by_operator || opens(unwrapped(ip)), is_on_this_machine) {
                Ok(()) => addresses.push(address),
                Err(closed) => refusal = refusal.or(Some(closed)),
            }
        }
        if addresses.is_empty() {
            return Err(refusal.unwrap_or_else(|| {
                Reason::UpstreamFailed.because(format!("{host} has no address in DNS."))
            }));
        }
        Ok(Addresses { target: target.clone(), addresses, by_operator })
    }

    pub(super) fn goes_through_proxy(&self, target: &Target) -> bool {
        self.config.proxy.is_some()
            && !self.config.no_proxy.iter().any(|pattern| pattern.matches_host(&target.host))
    }

    /// Applies `connect_to`, and says whether it did.
    fn redirected<'a>(&'a self, target: &'a Target) -> (&'a Host, u16, bool) {
        match self.config.connect_to.get(&HostPort { host: target.host.clone(), port: target.port }) {
            Some(instead) => (&instead.host, instead.port, true),
            None => (&target.host, target.port, false),
        }
    }

    fn check(
        &self,
        target: &Target,
        address: SocketAddr,
        opened: bool,
        is_local: fn(IpAddr) -> bool,
    ) -> Result<(), Refusal> {
        let ip = unwrapped(address.ip());
        let is_own = |own: &SocketAddr| {
            let reaches_any = own.ip().is_unspecified()
                && own.port() == address.port()
                && (ip.is_loopback() || is_local(ip));
            reaches_any
                || (own.port() == address.port() && (own.ip().to_canonical() == ip || ip.is_unspecified()))
        };
        let refuse =
            |what: &str| Reason::InternalAddress.because(format!("{} is {what}.", target.authority()));
        match classify(ip) {
            Class::Metadata => Err(refuse("a cloud metadata service, which no rule can open")),
            _ if self.listeners.iter().any(is_own) => Err(refuse("one of Tollgate's own listeners, which no rule can open")),
            Class::Internal if !opened => Err(refuse("an internal address, and no matching rule opens it").remedy(Remedy::by_flag(format!(
                "To allow it, set `internal = true` on the rule that matches it or, if none does, pass `--allow-internal {}`.",
                target.authority()
            )))),
            _ => Ok(()),
        }
    }

    pub(super) async fn resolve(&self, host: &Host, chosen_by: ChosenBy) -> Result<Vec<IpAddr>, Refusal> {
        match address_of(host) {
            Some(ip) if ip == Ipv4Addr::LOCALHOST && host.ip().is_none() => {
                return Ok(vec![ip, Ipv6Addr::LOCALHOST.into()]);
            }
            Some(ip) => return Ok(vec![ip]),
            None => {}
        }
        let found = Box::pin(self.dns.lookup(&self.config, host, chosen_by)).await;
        found.map_err(|why| {
            Reason::UpstreamFailed.because(format!("The name {host} could not be resolved: {why}."))
        })
    }
}

/// Tests by binding, which works only for a local address and sends no packet. An unexpected error, such as running out
/// of descriptors, counts as local, so the guard fails closed.
fn is_on_this_machine(ip: IpAddr) -> bool {
    let is_foreign = |error: std::io::Error| {
        matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT))
    };
    !UdpSocket::bind((ip, 0)).is_err_and(is_foreign)
}
