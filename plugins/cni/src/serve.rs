//! The plugin's side of the protocol: environment and JSON in, JSON and an exit code out.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::bundled::Program;
use crate::chain::{Attachment, Chain, Subject};
use crate::error::{BAD_CONFIG, BAD_ENVIRONMENT, Error, TRY_LATER, UNAVAILABLE, UNKNOWN_CONTAINER};
use crate::front::{self, Front};
use crate::invoke::Invocation;
use crate::json::Object;
use crate::record::Key;
use crate::result::Attached;
use crate::version::{Version, listed};
use crate::{PROGRAM, attach, collect};

/// How long a bundled plugin that another runtime started waits for an IPAM plugin. `dhcp` retries for a minute.
const IPAM_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    #[serde(flatten)]
    front: Front,
    runtime_config: Option<Object>,
    prev_result: Option<Value>,
    #[serde(rename = "cni.dev/valid-attachments")]
    valid_attachments: Option<Vec<Key>>,
    #[serde(rename = "cni.dev/attachments")]
    attachments: Option<Vec<Key>>,
}

/// Answers the one request that this process was started for, as the plugin that it is named after.
pub fn serve() -> ExitCode {
    let Some(verb) = std::env::var_os("CNI_COMMAND").filter(|verb| !verb.is_empty()) else {
        let release = env!("CARGO_PKG_VERSION");
        let versions = listed(&Version::ALL);
        let _ = writeln!(io::stderr(), "{PROGRAM} {release}: run by the container runtime. CNI versions: {versions}");
        return ExitCode::SUCCESS;
    };
    let verb = verb.to_string_lossy();
    let input = input();
    let stated = input.as_ref().ok().and_then(|input| input["cniVersion"].as_str()).filter(|text| !text.is_empty());
    let stated = stated.map(str::to_owned);
    let echoed = stated.clone().unwrap_or_else(|| Version::LATEST.to_string());
    // As a stub's interpreter, it gets the stub's path after its own.
    let bundled = std::env::args_os().take(2).find_map(|name| Program::named(name.as_ref()));
    let outcome = match (&*verb, bundled) {
        ("VERSION", _) => Ok(Some(json!({"cniVersion": echoed, "supportedVersions": Version::ALL}))),
        (_, Some(program)) => input.and_then(|input| answer_as(program, &verb, input)),
        _ => input.and_then(|input| answer(&verb, stated.map_or(Ok(Version::V0_1_0), |text| text.parse())?, input)),
    };
    let (reply, exit) = match outcome {
        Ok(reply) => (reply, ExitCode::SUCCESS),
        Err(error) => {
            (Some(json!({"cniVersion": echoed, "code": error.code(), "msg": error.to_string()})), ExitCode::FAILURE)
        }
    };
    reply.map_or(Ok(()), |reply| writeln!(io::stdout(), "{reply}")).map_or(ExitCode::FAILURE, |()| exit)
}

fn input() -> Result<Value, Error> {
    let mut bytes = Vec::new();
    io::stdin().take(front::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > front::MAX_BYTES {
        return Err(Error::new(BAD_CONFIG, format!("stdin: larger than the limit of {} bytes", front::MAX_BYTES)));
    }
    serde_json::from_slice(&bytes).map_err(|error| Error::from(error).within("stdin"))
}

fn answer_as(program: &Program, verb: &str, input: Value) -> Result<Option<Value>, Error> {
    let input: Object = serde_json::from_value(input).map_err(|error| Error::from(error).within("stdin"))?;
    let path = std::env::var_os("CNI_PATH").unwrap_or_default();
    let bin_dirs: Vec<PathBuf> = std::env::split_paths(&path).filter(|it| !it.as_os_str().is_empty()).collect();
    let call = Invocation {
        verb,
        container_id: &variable("CNI_CONTAINERID")?,
        netns: &variable("CNI_NETNS")?,
        ifname: &variable("CNI_IFNAME")?,
        args: &variable("CNI_ARGS")?,
        bin_dirs: &bin_dirs,
        timeout: IPAM_TIMEOUT,
        turn: None,
    };
    program.answer(call, &input)
}

fn answer(verb: &str, version: Version, input: Value) -> Result<Option<Value>, Error> {
    version.allows(verb)?;
    let Request { front, runtime_config, prev_result, valid_attachments, attachments } =
        serde_json::from_value(input).map_err(|error| Error::new(BAD_CONFIG, error).within("stdin"))?;
    let previous = prev_result.map(|result| Attached::read(result, version).map_err(|e| e.within("prevResult")));
    let state_dir = &front.state_dir;
    let current = front.chain.as_ref();
    let attachment = || attachment(verb, runtime_config.unwrap_or_default());
    match verb {
        "ADD" => {
            let attachment = attachment()?;
            let result = attach::add(state_dir, selected(&front, TRY_LATER)?, attachment, previous.transpose()?)?;
            return result.at(version).map(Some);
        }
        // The runtime's copy of the result may be damaged too, and DEL does without.
        "DEL" => attach::del(state_dir, current, &attachment()?, previous.and_then(Result::ok))?,
        "CHECK" => {
            let attachment = attachment()?;
            if attach::check_recorded(state_dir, &attachment.key)?.is_none() {
                let unknown = || Error::new(UNKNOWN_CONTAINER, format!("{} is not attached", attachment.key));
                let (chain, result) = current.zip(previous.transpose()?).ok_or_else(unknown)?;
                chain.check(Subject { attachment: &attachment, turn: None }, &result)?;
            }
        }
        "STATUS" => selected(&front, UNAVAILABLE)?.status()?,
        _ => {
            let valid = valid_attachments.or(attachments).unwrap_or_default();
            collect::sweep(state_dir, current, &|| Ok(valid.clone()))?;
        }
    }
    Ok(None)
}

fn selected(front: &Front, code: u32) -> Result<&Chain, Error> {
    match (&front.awaiting, &front.chain) {
        (None, Some(chain)) => Ok(chain),
        (reason, _) => Err(Error::new(code, reason.as_deref().unwrap_or("no network is selected"))),
    }
}

fn variable(name: &str) -> Result<String, Error> {
    let text = std::env::var_os(name).unwrap_or_default().into_string();
    text.map_err(|_| Error::new(BAD_ENVIRONMENT, format!("{name}: not UTF-8")))
}

fn attachment(verb: &str, capability_args: Object) -> Result<Attachment, Error> {
    let key = Key::new(&variable("CNI_CONTAINERID")?, &variable("CNI_IFNAME")?)?;
    let netns = variable("CNI_NETNS")?;
    if netns.is_empty() && verb != "DEL" {
        return Err(Error::new(BAD_ENVIRONMENT, format!("CNI_NETNS: {verb} needs it")));
    }
    Ok(Attachment { key, netns, args: variable("CNI_ARGS")?, capability_args })
}
