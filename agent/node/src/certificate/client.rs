//! The certificate by which the API server knows the node.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::settings::Certificates;
use holdfast_formats::renewal::{Credential, Step};
use holdfast_formats::x509::{COMMON_NAME, Certificate};
use holdfast_formats::{Invalid, invalid, renewal};
use holdfast_host::task::{Complaint, blocking, changed};
use holdfast_store::clock;
use http::StatusCode;
use jiff::Timestamp;

use super::kubeconfig::Context;
use super::pair::{Pair, Purpose};
use super::request::{self, Failure, Request};
use super::{LOOK_AGAIN, Pace};

/// Where a person approves each request, it should still be the same one when they come to it.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

pub struct Place {
    pub settings: Certificates,
    pub kubeconfig: PathBuf,
    pub node: String,
}

/// What the files hold.
#[derive(PartialEq)]
struct Holding {
    /// `Err` says why nothing can be used.
    certificate: Result<Option<Certificate>, Invalid>,
    /// Whether the certificate is the folder's, which then stands in for the kubeconfig's.
    is_stored: bool,
}

struct Renewer {
    api: Api,
    place: Arc<Place>,
    holding: Holding,
    bootstrap: Option<PathBuf>,
}

pub async fn start(api: Api, place: Place) {
    let holding = Holding { certificate: Ok(None), is_stored: false };
    let mut renewer = Renewer { api, place: Arc::new(place), holding, bootstrap: None };
    renewer.look().await;
    tokio::spawn(renewer.run());
}

impl Place {
    fn stored(&self) -> PathBuf {
        Purpose::Client.current(&self.settings.folder)
    }

    /// Blocks.
    fn holding(&self, now: Timestamp) -> Result<Holding, Invalid> {
        let named = Context::read(&self.kubeconfig)?
            .certificate()
            .and_then(|texts| texts.map(|texts| Ok((Pair::parse(&texts.chain, &texts.key)?.leaf, texts))).transpose());
        let named = named.map_err(|why| invalid!("{}: {why}", self.kubeconfig.display()));
        let named_end = named.iter().flatten().map(|(leaf, _)| leaf.not_after).next();
        if self.settings.rotate_client {
            match (Pair::read(&self.stored(), &self.stored()), &named) {
                // An operator replaces one that has run out by writing a new kubeconfig.
                (Ok(Pair { leaf, .. }), _) if now < leaf.not_after || named_end <= Some(leaf.not_after) => {
                    return Ok(Holding { certificate: Ok(Some(leaf)), is_stored: true });
                }
                // kubeadm takes this file as the sign of rotation, and points the kubeconfig at it.
                (_, Ok(Some((_, texts)))) => {
                    if let Err(error) = request::store(Purpose::Client, &self.settings.folder, &texts.chain, &texts.key)
                    {
                        tracing::warn!("cannot store the kubeconfig's certificate: {error}");
                    }
                }
                _ => {}
            }
        }
        Ok(Holding { certificate: Ok(named?.map(|(leaf, _)| leaf)), is_stored: false })
    }
}

impl Renewer {
    /// Reads the files, and has the uplink connect anew if its certificate has changed.
    async fn look(&mut self) {
        let place = self.place.clone();
        let read = move || {
            let bootstrap = place.settings.bootstrap_kubeconfig.clone().filter(|path| path.exists());
            (place.holding(clock::surely()), bootstrap)
        };
        let (holding, bootstrap) = blocking(read).await;
        let holding = holding.unwrap_or_else(|why| Holding { certificate: Err(why), is_stored: false });
        if holding != self.holding {
            self.api.identify(holding.is_stored.then(|| self.place.stored())).await;
        }
        (self.holding, self.bootstrap) = (holding, bootstrap);
    }

    fn credential(&self) -> Credential {
        let is_own = |it: &Certificate| it.subject(COMMON_NAME) == [request::user_name(&self.place.node)];
        match &self.holding.certificate {
            Ok(Some(it)) if is_own(it) || it.not_after <= clock::surely() => Credential::Certificate(it.life()),
            Ok(_) => Credential::Other,
            Err(_) => Credential::Nothing,
        }
    }

    async fn run(mut self) {
        let mut pace = Pace::FRESH;
        let mut complaint = Complaint::default();
        let chance = fastrand::f64();
        let mut corrections = clock::corrections();
        loop {
            let rotates = self.place.settings.rotate_client;
            let can_enrol = self.bootstrap.is_some();
            let outcome = match renewal::plan(self.credential(), rotates, can_enrol, chance, clock::surely()) {
                Step::Rest(time) => {
                    (pace, complaint) = (Pace::FRESH, Complaint::default());
                    let _ = tokio::time::timeout(time.min(LOOK_AGAIN), changed(&mut corrections)).await;
                    self.look().await;
                    continue;
                }
                Step::Enrol => Box::pin(self.enrol()).await,
                Step::Renew => match Box::pin(self.renew()).await {
                    Err(Failure::Api(error)) if error.is(StatusCode::UNAUTHORIZED) => Box::pin(self.enrol()).await,
                    outcome => outcome,
                },
            };
            match &outcome {
                Ok(()) => self.look().await,
                Err(failure) => failure.complain(&mut complaint, Purpose::Client),
            }
            pace.pause_after(&outcome).await;
            self.look().await;
        }
    }

    async fn ask(&self, api: &Api, patience: Duration) -> Result<(), Failure> {
        let Place { settings, node, .. } = &*self.place;
        let names = &BTreeSet::new();
        Request { purpose: Purpose::Client, node, names, folder: &settings.folder, patience }.make(api).await
    }

    async fn renew(&self) -> Result<(), Failure> {
        // Once the certificate has run out, only enrolment can help.
        let left = match self.credential() {
            Credential::Certificate(life) => Some(life.left(clock::surely())).filter(|left| !left.is_zero()),
            _ => None,
        };
        self.ask(&self.api, left.unwrap_or(PATIENCE).min(PATIENCE)).await
    }

    async fn enrol(&self) -> Result<(), Failure> {
        let Some(bootstrap) = self.bootstrap.clone() else {
            let trouble = self
                .holding
                .certificate
                .as_ref()
                .err()
                .map_or("the node's has run out or is refused".into(), Invalid::to_string);
            let remedy = match &self.place.settings.bootstrap_kubeconfig {
                Some(path) => format!("write a kubeconfig with a bootstrap token to {}", path.display()),
                None => "replace the kubeconfig, or give --bootstrap-kubeconfig".into(),
            };
            return Err(Failure::Local(invalid!("{trouble}; {remedy}")));
        };
        let api = Api::new(bootstrap.clone(), Duration::ZERO);
        let place = self.place.clone();
        let context = blocking(move || Context::read(&bootstrap)).await.map_err(Failure::Local)?;
        self.ask(&api, PATIENCE).await?;
        blocking(move || context.write_for(&place.stored(), &place.kubeconfig)).await.map_err(Failure::NotIssued)
    }
}
