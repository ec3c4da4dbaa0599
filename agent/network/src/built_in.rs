//! Gives the built-in network its ranges and peers, and has it tended whenever they or the host's routes change.

use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cni::built_in::{self, DEFAULT_RANGE, Offer, Standing};
use holdfast_host::task::{Complaint, Retry, blocking, changed, publish, until};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Network;
use super::peers::{self, Peers};

/// A link that comes up, like a pod that starts, changes several routes in a row.
const SETTLE: Duration = Duration::from_millis(200);

pub struct BuiltIn {
    /// `None` where it is off. What it left in an earlier run is still cleared.
    standing: Option<Standing>,
    state_dir: PathBuf,
    ranges: watch::Receiver<Vec<String>>,
    peers: watch::Receiver<Peers>,
    /// Open only while the network is in use. It is a netlink socket, which is read like any of datagrams.
    routes: Option<UdpSocket>,
    retry: Retry,
    due: Option<Instant>,
    complaint: Complaint,
}

pub enum News {
    /// The chain is out of date.
    Ranges,
    Surroundings,
}

impl BuiltIn {
    pub fn start(network: &Arc<Network>) -> Self {
        let cni = &network.settings.own.cni;
        let standing = Standing::of(cni.built_in, network.api.is_none());
        let (ranges, peers) = match network.api.as_ref().filter(|_| standing.is_some()) {
            Some(api) => (ranges_of_node(network), peers::start(network, api)),
            None => {
                let ranges = network.settings.pod_cidr.as_deref().unwrap_or(DEFAULT_RANGE).split(',');
                (watch::channel(ranges.map(|it| it.trim().into()).collect()).1, watch::channel(Peers::default()).1)
            }
        };
        let state_dir = cni.state_dir.clone();
        let retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
        Self { standing, state_dir, ranges, peers, routes: None, retry, due: None, complaint: Complaint::default() }
    }

    pub fn offer(&mut self) -> Option<Offer> {
        Some(Offer::new(self.standing?, &self.ranges.borrow_and_update()))
    }

    /// Brings the host in line, or clears it of a network that is no longer used.
    pub async fn tend(&mut self, is_selected: bool) {
        // A range or a chain that is missing for now must not cost running pods their routes.
        if !is_selected && self.standing == Some(Standing::Always) {
            self.due = None;
            return;
        }
        let offer = self.standing.filter(|_| is_selected).map(|it| Offer::new(it, &self.ranges.borrow()));
        let listening = self.listen(is_selected);
        let state_dir = self.state_dir.clone();
        let peers = self.peers.borrow_and_update().clone();
        let tended =
            blocking(move || built_in::tend(&state_dir, &offer.map(|it| it.ranges).unwrap_or_default(), &peers));
        match tended.await.map_err(std::io::Error::other).and(listening) {
            Ok(()) => {
                self.complaint.clear();
                self.retry.reset();
                self.due = None;
            }
            Err(why) => {
                self.complaint.raise(format!("the built-in network: {why}"));
                self.due = Some(Instant::now() + self.retry.next_pause());
            }
        }
    }

    fn listen(&mut self, is_wanted: bool) -> std::io::Result<()> {
        self.routes.take_if(|_| !is_wanted);
        if is_wanted && self.routes.is_none() {
            let opened = built_in::route_news().and_then(|it| UdpSocket::from_std(it.into()));
            self.routes = Some(opened.map_err(|error| {
                std::io::Error::new(error.kind(), format!("cannot follow the host's routes: {error}"))
            })?);
        }
        Ok(())
    }

    /// Cancel-safe: the kernel's news stays unread until this returns.
    pub async fn news(&mut self) -> News {
        let routes = async {
            let Some(socket) = &self.routes else { return pending().await };
            if socket.readable().await.is_err() {
                pending().await
            }
            sleep(SETTLE).await;
            // The tables themselves are read next, so news that overflowed is no loss.
            while socket.try_recv(&mut [0]).err().is_none_or(|it| it.raw_os_error() == Some(nix::libc::ENOBUFS)) {}
        };
        tokio::select! {
            () = changed(&mut self.ranges) => News::Ranges,
            () = changed(&mut self.peers) => News::Surroundings,
            () = until(self.due) => News::Surroundings,
            () = routes => News::Surroundings,
        }
    }
}

/// Those of the stored Node, until the API server's is heard. A Node that is deleted leaves them as they were.
fn ranges_of_node(network: &Network) -> watch::Receiver<Vec<String>> {
    let (sender, ranges) =
        watch::channel(network.node.object().map(|it| it.spec.pod_cidrs.clone()).unwrap_or_default());
    let mut registered = network.node.registered.subscribe();
    tokio::spawn(async move {
        while registered.changed().await.is_ok() {
            if let Some(node) = &*registered.borrow() {
                publish(&sender, node.0.spec.pod_cidrs.clone());
            }
        }
    });
    ranges
}
