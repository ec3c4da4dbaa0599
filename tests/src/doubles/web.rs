//! HTTP on the cloud's side of the uplinks: a page, a CONNECT proxy, and a slow way to the registry.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::image::{registry_url, start_registry};
use crate::lock;
use crate::world::CLOUD_IP;

/// Accepts connections until dropped, and keeps the head of each one's request.
struct Listener {
    address: SocketAddr,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Listener {
    fn start(serve: impl Fn(&str, TcpStream) -> io::Result<()> + Clone + Send + 'static) -> Self {
        let listener = TcpListener::bind((CLOUD_IP, 0)).unwrap();
        let own = Self { address: listener.local_addr().unwrap(), heads: Arc::default() };
        let heads = Arc::downgrade(&own.heads);
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let (Some(heads), serve) = (heads.upgrade(), serve.clone()) else { return };
                thread::spawn(move || {
                    let head = read_head(&mut client)?;
                    lock(&heads).push(head.clone());
                    drop(heads);
                    serve(&head, client)
                });
            }
        });
        own
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The accepting thread sees that we are gone only when a connection wakes it.
        self.heads = Arc::default();
        let _ = TcpStream::connect(self.address);
    }
}

/// Byte by byte, so that what follows the head stays in the socket.
fn read_head(client: &mut TcpStream) -> io::Result<String> {
    let mut head = Vec::new();
    let mut byte = [0];
    while !head.ends_with(b"\r\n\r\n") {
        client.read_exact(&mut byte)?;
        head.push(byte[0]);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

/// Gives one answer to every request.
pub struct WebServer {
    listener: Listener,
    answer: Arc<Mutex<(u16, String)>>,
}

impl WebServer {
    /// Serves this page.
    pub fn start(page: &str) -> Self {
        let answer = Arc::new(Mutex::new((200, page.to_owned())));
        let current = answer.clone();
        let listener = Listener::start(move |_, mut client| {
            let (status, page) = lock(&current).clone();
            write!(client, "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{page}", page.len())
        });
        Self { listener, answer }
    }

    /// Changes the answer.
    pub fn answer(&self, status: u16, page: &str) {
        *lock(&self.answer) = (status, page.into());
    }

    /// Its port at [`CLOUD_IP`].
    pub fn port(&self) -> u16 {
        self.listener.address.port()
    }

    /// Its URL, without a path.
    pub fn url(&self) -> String {
        format!("http://{}", self.listener.address)
    }

    /// The request line and headers of each request so far, in lower case.
    pub fn requests(&self) -> Vec<String> {
        lock(&self.listener.heads).iter().map(|head| head.to_lowercase()).collect()
    }
}

/// Tunnels to the cloud's side, whatever the host that a client names.
pub struct Proxy(Listener);

impl Proxy {
    /// Starts it on a free port. All that it tunnels goes to the API server.
    pub fn start() -> Self {
        Self::leading_to(|_| 6443)
    }

    /// The same, with a choice of port for each request's head.
    pub fn leading_to(port: impl Fn(&str) -> u16 + Clone + Send + 'static) -> Self {
        Self(Listener::start(move |head, mut client| {
            if !head.starts_with("CONNECT ") {
                return client.write_all(b"HTTP/1.1 405 Method Not Allowed\r\nContent-Length: 0\r\n\r\n");
            }
            let server = TcpStream::connect((CLOUD_IP, port(head)))?;
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let relay = |mut from: &TcpStream, mut to: &TcpStream| {
                let _ = io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Both)
            };
            thread::scope(|threads| {
                threads.spawn(|| relay(&server, &client));
                relay(&client, &server)
            })
        }))
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("http://{}", self.0.address)
    }

    /// The `HOST:PORT` of each tunnel that was asked for.
    pub fn targets(&self) -> Vec<String> {
        lock(&self.0.heads).iter().filter_map(|head| head.split(' ').nth(1)).map(String::from).collect()
    }
}

/// Relays to the run's registry, at five kilobytes a second for each request until it is told to hurry.
pub struct SlowRegistry {
    listener: Listener,
    is_slow: Arc<AtomicBool>,
}

impl SlowRegistry {
    /// Starts it on a free port.
    pub fn start() -> Self {
        start_registry();
        let is_slow = Arc::new(AtomicBool::new(true));
        let pace = is_slow.clone();
        let listener = Listener::start(move |head, mut client| {
            let mut registry = TcpStream::connect(registry_url().trim_start_matches("http://"))?;
            // One request for each connection, so that every one is recorded.
            write!(registry, "{}\r\nConnection: close\r\n\r\n", head.trim_end())?;
            while pace.load(SeqCst) && io::copy(&mut (&registry).take(1024), &mut client)? > 0 {
                thread::sleep(Duration::from_millis(200));
            }
            io::copy(&mut registry, &mut client).map(drop)
        });
        Self { listener, is_slow }
    }

    /// Lets everything through at full speed from now on.
    pub fn hurry(&self) {
        self.is_slow.store(false, SeqCst);
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("http://{}", self.listener.address)
    }

    /// How many requests so far had this text in their first line.
    pub fn asked_for(&self, text: &str) -> usize {
        lock(&self.listener.heads).iter().filter_map(|head| head.lines().next()).filter(|it| it.contains(text)).count()
    }
}
