//! Queues that limit a link's rate. The numbers are those of `linux/pkt_sched.h` and `linux/pkt_cls.h`.

use nix::libc::{RTM_GETQDISC, RTM_GETTFILTER, RTM_NEWQDISC, RTM_NEWTFILTER};

use super::link::{Link, Stack};
use super::netlink::{Attributes, Body, CREATE, EXCLUSIVE, at};
use crate::error::{Context, Error};

const ROOT: u32 = 0xffff_ffff;
const INGRESS: u32 = 0xffff_fff1;
const INGRESS_HANDLE: u32 = 0xffff_0000;
const BUCKET_HANDLE: u32 = 0x1_0000;
const KIND: u16 = 1;
const OPTIONS: u16 = 2;
const TBF_PARAMETERS: u16 = 1;
const TBF_RATE: u16 = 4;
const TBF_BURST: u16 = 6;
const U32_CLASS: u16 = 1;
const U32_SELECTOR: u16 = 5;
const U32_ACTIONS: u16 = 7;
const MIRRED_PARAMETERS: u16 = 2;
const ETHERNET: u8 = 1;
const EVERY_PROTOCOL: u16 = 3;
const STOLEN: u32 = 4;
const REDIRECT_TO_EGRESS: u32 = 1;

/// A token bucket, in bytes and bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    pub rate: u64,
    pub burst: u32,
    /// How much may wait for tokens.
    pub limit: u32,
}

fn header(link: &Link, handle: u32, parent: u32, info: u32) -> Body {
    Body::after(&[[0, link.index, handle, parent, info].map(u32::to_ne_bytes).as_flattened()])
}

impl Stack {
    /// Limits what a link sends.
    pub fn limit(&self, link: &Link, bucket: Bucket) -> Result<(), Error> {
        let short_rate = u32::try_from(bucket.rate).unwrap_or(u32::MAX);
        // `tc_tbf_qopt`: the rate, no peak rate, the limit, and two times that the kernel takes from the burst.
        let numbers = [0, short_rate, 0, 0, 0, bucket.limit, 0, 0].map(u32::to_ne_bytes);
        let options = Body::default()
            .bytes(TBF_PARAMETERS, &[&[0, ETHERNET, 0, 0], numbers.as_flattened()].concat())
            .bytes(TBF_RATE, &bucket.rate.to_ne_bytes())
            .number(TBF_BURST, bucket.burst);
        let body = header(link, BUCKET_HANDLE, ROOT, 0).text(KIND, "tbf").nest(OPTIONS, options);
        self.0.change(RTM_NEWQDISC, CREATE | EXCLUSIVE, body).context(format_args!("limiting {}", link.name))
    }

    /// The kernel reports the burst only as a time that may overflow, so the limit stands for it.
    pub fn is_limited(&self, link: &Link, bucket: Bucket) -> Result<bool, Error> {
        let read = |body: &[u8]| {
            let all = Attributes::after(20, body);
            let is_ours = u32::from_ne_bytes(at(body, 4)?) == link.index && all.text(KIND)? == "tbf";
            let parameters = all.nested(OPTIONS).bytes(TBF_PARAMETERS).filter(|_| is_ours)?;
            let short_rate = u32::from_ne_bytes(at(parameters, 8)?).into();
            let rate = all.nested(OPTIONS).array(TBF_RATE).map_or(short_rate, u64::from_ne_bytes);
            Some((rate, u32::from_ne_bytes(at(parameters, 24)?)))
        };
        let found = self.0.dump(RTM_GETQDISC, header(link, 0, 0, 0), read).context("listing queues")?;
        Ok(found.contains(&(bucket.rate, bucket.limit)))
    }

    /// Passes all that `link` receives through the queue of `through`.
    pub fn divert(&self, link: &Link, through: &Link) -> Result<(), Error> {
        let queue = header(link, INGRESS_HANDLE, INGRESS, 0).text(KIND, "ingress");
        // `tc_u32_sel`: terminal, with one key of zeros, which every packet matches.
        let selector = [&[1, 0, 1][..], &[0; 29]].concat();
        let mirred = [0, 0, STOLEN, 0, 0, REDIRECT_TO_EGRESS, through.index].map(u32::to_ne_bytes);
        let mirred = Body::default().bytes(MIRRED_PARAMETERS, mirred.as_flattened());
        let options = Body::default()
            .number(U32_CLASS, BUCKET_HANDLE | 1)
            .bytes(U32_SELECTOR, &selector)
            .nest(U32_ACTIONS, Body::default().nest(1, Body::default().text(KIND, "mirred").nest(OPTIONS, mirred)));
        let first_for_all = 1 << 16 | u32::from(EVERY_PROTOCOL.to_be());
        let filter = header(link, 0, INGRESS_HANDLE, first_for_all).text(KIND, "u32").nest(OPTIONS, options);
        [(RTM_NEWQDISC, queue), (RTM_NEWTFILTER, filter)]
            .into_iter()
            .try_for_each(|(kind, body)| self.0.change(kind, CREATE | EXCLUSIVE, body))
            .context(format_args!("diverting {} through {}", link.name, through.name))
    }

    pub fn is_diverted(&self, link: &Link, through: &Link) -> Result<bool, Error> {
        let target = |body: &[u8]| {
            let action = Attributes::after(20, body).nested(OPTIONS).nested(U32_ACTIONS).nested(1);
            at(action.nested(OPTIONS).bytes(MIRRED_PARAMETERS)?, 24).map(u32::from_ne_bytes)
        };
        let found = self.0.dump(RTM_GETTFILTER, header(link, 0, INGRESS_HANDLE, 0), target);
        Ok(found.context("listing filters")?.contains(&through.index))
    }
}
