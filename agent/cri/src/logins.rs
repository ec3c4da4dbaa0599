//! The node's own logins for registries: a Docker configuration file, and credential provider plugins.

use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_core::pod::entitlement::Source;
use holdfast_core::pod::image::{self, Login};
use holdfast_core::pod::provider::{self, Account, Answer, Caller, Provider};
use holdfast_core::settings::Settings;
use holdfast_formats::{Invalid, document, invalid};
use holdfast_host::program::{self, Command};
use holdfast_host::task::blocking;
use holdfast_sys::file::{children, read_bounded};
use tokio::sync::Mutex;
use tokio::time::Instant;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 1 << 20;

pub struct Logins {
    root: PathBuf,
    programs: PathBuf,
    providers: Vec<(Provider, Answers)>,
}

/// The answers that still serve, and until when. The lock makes pulls share one run.
type Answers = Mutex<Vec<(Answer, Instant)>>;

impl Logins {
    pub fn open(settings: &Settings) -> Result<Self, Invalid> {
        let programs = settings.credential_provider_programs.clone();
        let mut providers = Vec::new();
        for path in settings.credential_provider_config.iter().flat_map(|it| config_files(it)) {
            let in_file = |why: Invalid| why.at(path.display());
            let bytes = read_bounded(&path, document::MAX_BYTES).map_err(Invalid::of)?;
            for document in document::read(&bytes).map_err(|error| in_file(Invalid::of(error)))? {
                providers.extend(provider::read(&document).map_err(in_file)?);
            }
        }
        if let Some(missing) = providers.iter().map(|it| programs.join(&it.name)).find(|it| !it.is_file()) {
            return Err(invalid!("credential provider {} does not exist", missing.display()));
        }
        let providers = providers.into_iter().map(|it| (it, Mutex::default())).collect();
        Ok(Self { root: settings.root_dir.clone(), programs, providers })
    }

    /// Those of the tokens that plugins want for this image.
    pub fn audiences<'a>(&'a self, image: &'a str) -> impl Iterator<Item = &'a str> {
        let serving = self.providers.iter().filter(|(it, _)| it.serves(image));
        serving.filter_map(|(it, _)| Some(it.token_attributes.as_ref()?.service_account_token_audience.as_str()))
    }

    /// A plugin that fails is logged, and the pull goes on with the other logins.
    pub async fn find(&self, image: &str, account: Option<&Account>) -> Vec<Login> {
        let home = std::env::home_dir().unwrap_or_default();
        let files = [self.root.join("config.json"), home.join(".docker/config.json"), "/.docker/config.json".into()];
        let file = blocking(move || files.iter().find_map(|it| read_bounded(it, MAX_BYTES).ok())).await;
        let mut all = image::logins_in(file.iter().map(|it| (it.as_slice(), Source::Node)), image);
        for (provider, answers) in self.providers.iter().filter(|(it, _)| it.serves(image)) {
            let Some(caller) = provider.caller(account) else { continue };
            let mut answers = answers.lock().await;
            answers.retain(|(_, until)| *until > Instant::now());
            if !answers.iter().any(|(it, _)| it.covers(image, &caller)) {
                match self.ask(provider, image, &caller, account).await {
                    Ok(answer) => answers.extend(Instant::now().checked_add(answer.lasts).map(|until| (answer, until))),
                    Err(why) => tracing::warn!("credential provider {}: {why}", provider.name),
                }
            }
            all.extend(answers.iter().filter(|(it, _)| it.covers(image, &caller)).flat_map(|(it, _)| it.logins(image)));
        }
        all
    }

    async fn ask(
        &self,
        provider: &Provider,
        image: &str,
        caller: &Caller,
        account: Option<&Account>,
    ) -> Result<Answer, Invalid> {
        let mut command = Command::new(self.programs.join(&provider.name));
        command.args(&provider.args).envs(provider.env.iter().map(|it| (&it.name, &it.value)));
        let done =
            program::run(&mut command, format!("{}\n", provider.request(image, caller, account)).as_bytes(), TIMEOUT)
                .await
                .map_err(Invalid::of)?;
        match done.status.success() {
            true => provider.answer(image, caller.clone(), &done.stdout),
            false => Err(invalid!("{}: {:.400}", done.status, String::from_utf8_lossy(&done.stderr).trim())),
        }
    }
}

fn config_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.to_owned()];
    }
    let is_config = |it: &PathBuf| it.extension().is_some_and(|it| it == "json" || it == "yaml" || it == "yml");
    children(path).unwrap_or_default().into_iter().filter(is_config).collect()
}
