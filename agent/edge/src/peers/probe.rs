//! One peer's checks.

use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use holdfast_formats::peers::vote::{Ask, Question, Vote};
use holdfast_formats::peers::{Kind, Member, Settings};
use holdfast_host::http_client::fetch::{self, Peer};
use http::HeaderMap;
use ring::rand::{SecureRandom, SystemRandom};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::exchange;

const PATIENCE: Duration = Duration::from_secs(2);

/// Whether it passes, and its own vote if it gave one.
pub async fn run(settings: &Settings, name: &str, member: &Member, question: &Question) -> (bool, Option<Vote>) {
    let others = join_all(settings.checks.iter().map(|it| timeout(PATIENCE, reaches(member, &it.kind))));
    let (vote, others) = tokio::join!(timeout(PATIENCE, vote_of(name, member, question)), others);
    let vote = vote.ok().flatten();
    let passed = |outcome: Result<Option<bool>, _>| outcome.is_ok_and(|it| it.unwrap_or(vote.is_some()));
    (settings.passes(&Vec::from_iter(others.into_iter().map(passed))), vote)
}

async fn vote_of(name: &str, member: &Member, question: &Question) -> Option<Vote> {
    let mut challenge = [0; 12];
    SystemRandom::new().fill(&mut challenge).ok()?;
    let ask = Ask { question: question.clone(), challenge: BASE64_STANDARD.encode(challenge) };
    let vote = exchange::ask(member.address, &ask).await?;
    (vote.voter == name && vote.challenge == ask.challenge && vote.is_by(&member.key, question)).then_some(vote)
}

/// `None` for the check that the peer's vote settles.
async fn reaches(member: &Member, kind: &Kind) -> Option<bool> {
    let at = |port: &u16| SocketAddr::new(member.address.ip(), *port);
    Some(match kind {
        Kind::Agent => return None,
        Kind::Tcp(port) => TcpStream::connect(at(port)).await.is_ok(),
        Kind::Http(port, path) => match format!("http://{}{path}", at(port)).parse() {
            Ok(url) => Box::pin(fetch::get(url, &HeaderMap::new(), Peer::Pod, 0))
                .await
                .is_ok_and(|page| (200..400).contains(&page.status.as_u16())),
            Err(_) => false,
        },
    })
}
