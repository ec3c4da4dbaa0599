//! nginx, as a peer and as a backend.

use std::fs;
use std::net::TcpStream;

use holdfast_tests::fleet::Replica;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world::{self, CLOUD_IP};

/// One worker with no log of requests, whose connections are never closed for their age. It listens at `port`.
pub fn start(port: u16, http: &str) -> Replica {
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path nginx-temp;")).concat();
    let config = format!(
        "daemon off; master_process off; pid nginx-{port}.pid; events {{ worker_connections 4096; }}
         http {{ {folders} access_log off; proxy_headers_hash_bucket_size 128; keepalive_requests 100000000; ssl_protocols TLSv1.3;
                 proxy_http_version 1.1; proxy_set_header Connection ''; {http} }}"
    );
    let folder = world::folder();
    let file = format!("nginx-{port}.conf");
    fs::write(folder.join(&file), config).unwrap();
    let nginx = Replica::of(
        &tool("nginx/usr/sbin/nginx"),
        &["-e", "stderr", "-p", folder.to_str().unwrap(), "-c", &file].map(String::from),
    );
    until("nginx", || TcpStream::connect((CLOUD_IP, port)).is_ok());
    nginx
}
