//! One target for each parser that this project wrote. Each must not panic, and most also hold the parser to a rule: that
//! what it prints reads back, that it does not matter how its input is cut up, or that it agrees with another parser.

mod streams;
mod texts;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Good inputs to start from, and each input that has ever shown a fault.
    pub seeds: &'static [&'static [u8]],
}

/// The first byte of a stream's input is the size of the pieces that it is cut into.
pub const TARGETS: [Target; 9] = [
    Target {
        name: "documents",
        run: texts::documents,
        seeds: &[
            b"kind: Pod\nspec:\n  a: &x [1, 0x1f, 1e3, yes, ~, 'q']\n  b: {<<: {c: *x}}\n---\nd: !!binary dGVh\ne: |\n  text\n",
            b"\xef\xbb\xbf{\"kind\": \"List\", \"items\": [{\"a\": [1.5, null, \"\\u00e9\"]}]} {\"b\": true}",
            b"\xff\xfea\0:\0 \x001\0",
        ],
    },
    Target {
        name: "quantities",
        run: texts::quantities,
        seeds: &[b"1.5Gi", b"100m", b"-12e3", b"+.5E", b"1h30m0.5s", b"250us"],
    },
    Target {
        name: "api-paths",
        run: texts::api_paths,
        seeds: &[
            b"GET /api/v1/namespaces/shop/pods?watch=1&fieldSelector=metadata.name%3Dtill,a!=b&resourceVersion=07",
            b"GET /apis/apps/v1/watch/namespaces/shop/deployments/till/scale?labelSelector=a+in+(b,c)&limit=5",
            b"POST /exec/shop/till/main?command=sh&input=1&output=1&port=80,81",
            b"GET /containerLogs/shop/till/main?sinceSeconds=5&tailLines=2&sinceTime=2030-01-01T00:00:00Z",
            b"GET /stats/summary",
            b"GET /api/v1/namespaces/shop/pods?watch=%si",
            b"GET /api/v1/%77atch/pods",
        ],
    },
    Target {
        name: "hpack",
        run: streams::hpack,
        seeds: &[
            b"\x05\0\0\x0a\x01\x04\0\0\0\x01\x83\x86\x41\x04/a/b\x84\xbe",
            b"\x02\0\0\x08\x01\x28\0\0\0\x01\x01\0\0\0\0\x10\x83\0\0\0\x04\x09\x04\0\0\0\x01\x41\x82\x63\x1f",
        ],
    },
    Target {
        name: "http-framing",
        run: streams::http_framing,
        seeds: &[b"\x07POST / HTTP/1.1\r\nContent-Length: 3\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"],
    },
    Target {
        name: "spdy",
        run: streams::spdy,
        seeds: &[
            b"\x80\x03\0\x02\0\0\0\0\0\0\0\x01\0\0\0\x14{\"status\":\"Success\"}",
            b"\0\0\0\x01\0\0\0\x3c{\"details\":{\"causes\":[{\"reason\":\"ExitCode\",\"message\":\"3\"}]}}",
        ],
    },
    Target {
        name: "dbus",
        run: streams::dbus,
        seeds: &[b"\x03l\x02\0\x01\x08\0\0\0\x01\0\0\0\x0f\0\0\0\x05\x01u\0\x07\0\0\0\x08\x01g\0\x01s\0\0\x03\0\0\0job\0"],
    },
    Target {
        name: "netlink",
        run: streams::netlink,
        seeds: &[
            b"\x1c\0\0\0\x10\0\x02\0\x01\0\0\0\0\0\0\0\x0c\0\x01\x80\x08\0\x02\0\x0a\0\0\x01\x14\0\0\0\x03\0\0\0\x01\0\0\0\0\0\0\0\0\0\0\0",
        ],
    },
    Target {
        name: "log-lines",
        run: streams::log_lines,
        seeds: &[
            b"\x092030-01-01T00:00:00.5Z stdout P te\n2030-01-01T01:00:01+01:00 stderr F a\n",
            b"\x40{\"time\":\"2030-01-01T00:00:00Z\",\"log\":\"tea\\n\"}\n",
        ],
    },
];

#[cfg(test)]
mod tests {
    #[test]
    fn each_parser_keeps_its_rules_on_its_seeds_and_on_every_start_of_them() {
        for target in super::TARGETS {
            for seed in target.seeds {
                (0..=seed.len()).for_each(|length| (target.run)(&seed[..length]));
            }
        }
    }
}
