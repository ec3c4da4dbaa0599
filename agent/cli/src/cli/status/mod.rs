//! `holdfast status`: the node's parts on one screen.

mod unaided;

use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Command};
use holdfast_core::report::status::{Health, Status};

use super::client::{self, Client};
use super::exit::{Exit, Failure, Outcome};
use super::lists::tone;
use super::output::Tone::{Plain, Strong};
use super::output::{self, Table, paint};

const WATCH_PERIOD: Duration = Duration::from_secs(2);
/// How many pods that are not well are named.
const NAMED: usize = 10;

pub fn command() -> Command {
    let watch = Arg::new("watch").short('w').long("watch").action(ArgAction::SetTrue);
    Command::new("status").about("Show the uplink, runtime, network, plugins, certificates, disk and pods").args([
        watch.help("Keep showing it, until interrupted"),
        output::format_arg(),
        client::root_arg(),
    ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let client = Client::new(matches);
    let as_json = output::wants_json(matches);
    let text = |status: &Status| if as_json { output::json(status) } else { Ok(page(status)) };
    client::block_on(async {
        if !matches.get_flag("watch") {
            let status = look(&client).await?;
            output::print(&text(&status)?)?;
            let is_well = status.health() < Health::Failing;
            return Ok(if status.agent.problem.is_some() { Exit::Unreachable } else { Exit::well_if(is_well) });
        }
        let redraws = output::is_screen() && !as_json;
        let mut shown = None;
        loop {
            let status = look(&client).await?;
            // Ages and free bytes differ each time, and would fill a log.
            let gist = (Vec::from_iter(status.checks.iter().map(|it| it.health)), status.pods.clone());
            let lead = if redraws {
                "\x1b[H\x1b[2J"
            } else if shown.is_some() && !as_json {
                "\n"
            } else {
                ""
            };
            if (redraws || shown.as_ref() != Some(&gist)) && !output::offer(&format!("{lead}{}", text(&status)?))? {
                return Ok(Exit::Well);
            }
            shown = Some(gist);
            tokio::time::sleep(WATCH_PERIOD).await;
        }
    })
}

async fn look(client: &Client) -> Result<Status, Failure> {
    match client.get("/v1/status").await {
        Err(Failure(Exit::Unreachable, why)) if nix::unistd::geteuid().is_root() => {
            Ok(unaided::status(client, why).await)
        }
        outcome => outcome,
    }
}

fn page(status: &Status) -> String {
    let mut table = Table::default();
    for it in &status.checks {
        let word = format!("{:?}", it.health).to_lowercase();
        table.row(&[(Plain, &it.name), (tone(it.health), &word), (Plain, &it.summary)]);
    }
    let mut page = format!("{} at {:.0}\n\n{}", paint(Strong, &status.node), status.time, table.render());
    let mut troubled = Vec::from_iter(status.pods.iter().filter(|it| it.health() == Health::Failing));
    troubled.extend(status.pods.iter().filter(|it| it.health() == Health::Warning));
    let mut table = Table::default();
    for it in troubled.iter().take(NAMED) {
        let cause = it.cause.as_deref().unwrap_or_default();
        table.row(&[
            (Plain, &it.title()),
            (tone(it.health()), cause),
            (Plain, &format!("see `holdfast why {}`", it.title())),
        ]);
    }
    if !troubled.is_empty() {
        page += &format!("\n{}", table.render());
    }
    if troubled.len() > NAMED {
        page += &format!("and {} more; see `holdfast pods`\n", troubled.len() - NAMED);
    }
    page
}
