//! An HTTP/1.1 backend on the cloud's side that tells what it was sent, and fails on request.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::lock;
use crate::world::CLOUD_IP;

/// What it does with a request.
#[derive(Clone, Copy)]
pub enum Act {
    Answer(u16),
    /// Answers after that many seconds.
    Wait(u64),
    HangUp,
}

/// Its answer is JSON with its `port`, and the request's `line`, `headers` and `body`. After an upgrade it echoes.
#[derive(Clone)]
pub struct Echo {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

struct State {
    health: u16,
    acts: VecDeque<Act>,
    seen: Vec<Value>,
}

impl Echo {
    /// It lasts as long as the run.
    pub fn start() -> Self {
        let listener = TcpListener::bind((CLOUD_IP, 0)).unwrap();
        let state = Arc::new(Mutex::new(State { health: 200, acts: VecDeque::new(), seen: Vec::new() }));
        let echo = Self { port: listener.local_addr().unwrap().port(), state };
        let own = echo.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let own = own.clone();
                thread::spawn(move || own.talk(stream));
            }
        });
        echo
    }

    /// The status of `/healthz` and `/readyz`, which are not recorded.
    pub fn set_health(&self, status: u16) {
        lock(&self.state).health = status;
    }

    /// For the next requests, in order.
    pub fn script(&self, acts: &[Act]) {
        lock(&self.state).acts = acts.iter().copied().collect();
    }

    /// The requests since this was last asked.
    pub fn take(&self) -> Vec<Value> {
        std::mem::take(&mut lock(&self.state).seen)
    }

    fn talk(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(stream.try_clone()?);
        loop {
            let head = reader
                .by_ref()
                .lines()
                .take_while(|it| it.as_ref().is_ok_and(|it| !it.is_empty()))
                .collect::<io::Result<Vec<_>>>()?;
            let Some((line, fields)) = head.split_first() else { return Ok(()) };
            let mut headers = json!({});
            for (name, value) in fields.iter().filter_map(|it| it.split_once(':')) {
                let slot = &mut headers[name.to_lowercase()];
                *slot = slot.as_str().map_or(value.trim().into(), |before| format!("{before}|{}", value.trim())).into();
            }
            let mut body = String::new();
            reader
                .by_ref()
                .take(headers["content-length"].as_str().map_or(0, |it| it.parse().unwrap()))
                .read_to_string(&mut body)?;
            let told = json!({"port": self.port, "line": line, "headers": headers, "body": body});
            let mut state = lock(&self.state);
            let is_check = line.contains(" /healthz ") || line.contains(" /readyz ");
            state.seen.extend((!is_check).then(|| told.clone()));
            let act =
                if is_check { Act::Answer(state.health) } else { state.acts.pop_front().unwrap_or(Act::Answer(200)) };
            drop(state);
            let status = match act {
                _ if headers["upgrade"].is_string() => {
                    stream.write_all(b"HTTP/1.1 101 -\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")?;
                    return io::copy(&mut reader, &mut stream).map(drop);
                }
                Act::HangUp => return Ok(()),
                Act::Answer(status) => status,
                Act::Wait(seconds) => {
                    thread::sleep(Duration::from_secs(seconds));
                    200
                }
            };
            let told = format!("{told}\n");
            stream
                .write_all(format!("HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n{told}", told.len()).as_bytes())?;
        }
    }
}
